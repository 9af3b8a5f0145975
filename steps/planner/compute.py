"""The seconds that one device spends in kernels, forward and backward, by cause."""

import math

from steps.config.model.architecture import Matrix
from steps.planner.hardware import Hardware
from steps.planner.kernel_sizes import GPU_EXPERT_TILE, attention_block, unrolls_layers
from steps.planner.layout import Job, Layout, Share, exchanged, share_of
from steps.planner.memory import jax_saved, layer_weights

Passes = tuple[float, float]  # Seconds in the forward pass and in the backward pass.

_GATHER_EFFICIENCY = 0.75  # Two efficiencies relative to streaming through memory, from the B200's microbenchmarks.
_LOSS_EFFICIENCY = 0.42
_ROUTER_KERNELS = 20  # The kernels for softmax, top-k, masks, counts and the balance loss.


class Kernels:
    """Estimates the seconds that one device's kernels take on one micro-batch."""

    def __init__(self, job: Job, layout: Layout, hardware: Hardware) -> None:
        self.shape, self.layout, self.hardware, self.width = job.shape, layout, hardware, job.compute_bytes
        self.job, self.seq_len, self.is_jax = job, job.seq_len, job.runtime == "jax"
        self.share: Share = share_of(job, layout)
        self.peak = hardware.flops_per_second / (hardware.float32_slowdown if self.width == 4 else 1)

    def layer(self, routed: bool) -> dict[str, float]:
        shape, share, tp = self.shape, self.share, self.layout.tp
        multiply = self._float8_matmul if self.job.has_float8 else self.matmul
        products = [multiply(m.share(tp), share.tokens if m.split else share.between) for m in shape.matrices(routed)]
        passes = {"matmuls": _total(products), "attention": self.attention(), "elementwise": self._elementwise(routed)}
        further = shape.further_flops(self.seq_len) / shape.layers * share.tokens / tp
        if own := further / (self.peak * self.hardware.matmul_efficiency):
            passes["matmuls"] = _total([passes["matmuls"], (own, 2 * own)])
        if routed:
            passes |= {"experts": self._experts(), "routing": self._routing()}
        if self.is_jax and self.hardware.kind != "tpu":  # A TPU's matmuls read and write the stacks themselves.
            passes["copies"] = self._stack_copies(routed)
        seconds = {cause: forward + backward for cause, (forward, backward) in passes.items()}
        if self.layout.recompute == "none":
            return seconds
        selective = ("attention", "elementwise") if self.is_jax else ("attention",)
        redone = sum(passes[cause][0] for cause in (passes if self.layout.recompute == "full" else selective))
        if self.is_jax and self.layout.recompute == "full":  # No gradient needs the layer's last product.
            redone -= (passes["experts"][0] / (2 + shape.gated) if routed else 0) + products[-1][0]
        return seconds | {"recomputation": redone}

    def output(self) -> dict[str, float]:
        """Time the output layer and the loss.

        Megatron reads the logits twice, writes their gradient and scales it. The core reads them three times in
        float32, and writes their gradient. On a CPU, exponentials take longer than any of that.
        """
        share, logits = self.share, self.share.tokens * self.share.vocab
        is_streaming = self.is_jax and self.hardware.kind != "cpu"
        each = 3 * 4 + self.width if is_streaming else 5 * (4 if self.is_jax else self.width) / _LOSS_EFFICIENCY
        loss = self.stream(logits * each, 4)
        return {"matmuls": sum(self.matmul(Matrix(self.shape.hidden, share.vocab, None), share.tokens)), "loss": loss}

    def embedding(self) -> dict[str, float]:
        """Time the embedding, whose gradient is a whole table that is zeroed, filled, and added to a float32 sum."""
        return {"elementwise": self.stream(self.shape.hidden * self.share.vocab * (2 * self.width + 8), 4)}

    def matmul(self, matrix: Matrix, rows: float, count: int = 1, speedup: float = 1) -> Passes:
        """Time `count` matmuls of `rows` rows each.

        Arithmetic and memory traffic overlap, but not fully. The weight's gradient is added to a float32 sum.
        """
        arithmetic = 2 * rows * matrix.size / (speedup * self.peak * self.hardware.matmul_efficiency)
        activations = self.width * rows * (matrix.inputs + matrix.outputs)
        product, gradient = (
            count * math.hypot(arithmetic, (activations + each * matrix.size) / self.hardware.memory_bytes_per_second)
            + math.sqrt(count) * self.hardware.kernel_seconds / 3
            for each in (self.width, 8)
        )
        return product, product + gradient

    def attention(self) -> Passes:
        """Time attention. The head size is padded to a power of two, and the backward pass recomputes the scores."""
        shape, layout, hardware = self.shape, self.layout, self.hardware
        key, value = (2 ** math.ceil(math.log2(size)) for size in (shape.head_size, shape.value_size))
        # The JAX kernel computes the blocks on the diagonal in full.
        block = min(self.seq_len, attention_block(hardware.kind)) * self.is_jax
        # A window leaves a band along the diagonal. Layers that differ are averaged.
        reaches = shape.keys_in_reach(self.seq_len) if shape.window or shape.delta_net else [self.seq_len]
        keys = sum(
            reach * (2 - reach / self.seq_len) + block * (1 + (reach < self.seq_len)) for reach in reaches if reach
        )
        pairs = layout.micro_batch * shape.heads / (layout.tp * layout.cp) * self.seq_len * keys / len(reaches) / 2
        forward = 2 * pairs * (key + value) / (self.peak * hardware.attention_forward_efficiency)
        backward = 2 * pairs * (3 * key + 2 * value) / (self.peak * hardware.attention_backward_efficiency)
        return math.hypot(forward, 3 * hardware.kernel_seconds), math.hypot(backward, 3 * hardware.kernel_seconds)

    def stream(self, size: float, kernels: int) -> float:
        return size / self.hardware.memory_bytes_per_second + kernels * self.hardware.kernel_seconds

    def _float8_matmul(self, matrix: Matrix, rows: float) -> Passes:
        """Each operand is read once for its scales, and read and written once more for each product that takes it."""
        inputs, outputs, cast = rows * matrix.inputs, rows * matrix.outputs, self.width + 1
        forward = self.stream((self.width + cast) * (inputs + matrix.size), 4)
        backward = self.stream(self.width * outputs + cast * (2 * outputs + inputs + matrix.size), 5)
        return _total([self.matmul(matrix, rows, speedup=1 + self.hardware.multiplies_float8), (forward, backward)])

    def _elementwise(self, routed: bool) -> Passes:
        shape, share, tp = self.shape, self.share, self.layout.tp
        hidden, qkv = shape.hidden * share.between, shape.qkv_width * share.tokens / tp
        inner = (
            [shape.shared_mlp * share.tokens, shape.expert_mlp * share.expert_rows]
            if routed
            else [shape.mlp * share.tokens]
        )
        # For each part: its elements, its reads and writes of them (forward, backward), and its kernels per pass.
        parts: list[tuple[float, int, int, int]] = [
            (2 * hidden, 2, 3, 2),  # Norms.
            (2 * hidden, 3, 3, 2),  # Residual sums.
            (qkv, 4, 4, 4),  # Splitting into heads, and RoPE.
            *((size / tp, 2 + shape.gated, 3 + 2 * shape.gated, 1) for size in inner if size),
        ]
        if shape.qk_norm:
            parts.append((qkv, 2, 3, 2))
        if shape.latent:  # Latent attention has two more norms, and joins the rotated part of a head to the rest.
            parts.append((qkv, 4, 4, 8))
        if self.layout.cp > 1:  # Heads are rearranged before and after the all-to-alls.
            parts.append((qkv + shape.out_width * share.tokens / tp, 4, 4, 8))
        return _total(
            [(self.stream(self.width * n * f, k), self.stream(self.width * n * b, k)) for n, f, b, k in parts]
        )

    def _experts(self) -> Passes:
        """Time the experts as grouped matmuls.

        The core pads each expert's rows on a GPU. On a CPU it loops over tiles, and copies each expert's weights.
        """
        count, matrices = self.shape.experts // self.layout.ep, self.shape.feed_forward(self.shape.expert_mlp)
        rows, matrices = self.share.expert_rows / count, [matrix.share(self.layout.tp) for matrix in matrices]
        if not self.is_jax or self.hardware.kind != "cpu":
            rows += GPU_EXPERT_TILE / 2 * (self.is_jax and self.hardware.kind == "gpu")
            return _total([self.matmul(matrix, rows, count) for matrix in matrices])
        padded = rows + max(rows / 10, 32)
        size = sum(matrix.size for matrix in matrices)
        copies = self.stream(2 * self.width * size, 8), self.stream((2 * self.width + 4 * 4) * size, 16)
        return _total([*(self.matmul(matrix, padded) for matrix in matrices), copies] * count)

    def _stack_copies(self, routed: bool) -> Passes:
        """Time the core's layer loop as it copies weights, saved values and gradients into and out of stacks."""
        elements = sum(layer_weights(self.job, self.layout, routed))
        weights = elements * (self.job.weight_bytes / self.layout.weight_shards + self.width)
        saved = jax_saved(self.job, self.layout, routed, self.width) * (self.layout.recompute != "full")
        if self.hardware.kind == "cpu":  # On a CPU, each matmul packs its weight, and no copy is fused with other work.
            weights, saved = 2 * weights, 2 * saved
        elif unrolls_layers("gpu", self.shape.layers, self.layout.recompute):
            saved = 0
        return self.stream(weights + saved, 10), self.stream(2 * weights + saved, 10)

    def _routing(self) -> Passes:
        """Time the routing. Rows are gathered for the experts and back, and twice each way around an all-to-all."""
        moves = 4 if self.layout.ep > 1 and not self.is_jax else 2
        size = 2 * self.width * self.shape.hidden * self.share.expert_rows / _GATHER_EFFICIENCY
        sent = exchanged(self.job, self.layout)[0] if self.is_jax and self.layout.ep > 1 else 0
        buffers = 2 * 2 * self.width * self.shape.hidden * sent / _GATHER_EFFICIENCY
        return (self.stream(moves * size + buffers, moves + _ROUTER_KERNELS),) * 2

    def accumulation(self, weights: float) -> dict[str, float]:
        return {"elementwise": self.stream(3 * 4 * weights, 10)}

    def optimizer(self, held: float, optimized: float) -> float:
        """Time the optimizer step: zero, scale, measure and clip the gradients, run Adam, and copy the weights back."""
        if self.is_jax:
            return self.stream(optimized * (8 + 4 + 28), 20)
        return self.stream(held * (4 + 8) + optimized * (4 + 8 + 28 + 6), 20)


def _total(passes: list[Passes]) -> Passes:
    return sum(forward for forward, _ in passes), sum(backward for _, backward in passes)
