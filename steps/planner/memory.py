"""The peak memory of one device of a pipeline stage, in bytes by cause, with the activations of one micro-batch."""

import math
from typing import NamedTuple

from steps.planner.kernel_sizes import GPU_EXPERT_TILE, most_loss_tokens
from steps.planner.layout import Job, Layout, Share, Stage, exchanged, micro_batches, share_of

_WORKSPACE_BYTES = 2 * 2**25  # cuBLAS has one workspace for the forward thread and one for the backward thread.


class WeightCounts(NamedTuple):
    """The number of weight elements on one device, before any sharding over replicas."""

    matrices: int
    experts: int
    vectors: int


def layer_weights(job: Job, layout: Layout, routed: bool) -> WeightCounts:
    shape, tp = job.shape, layout.tp
    expert = sum(matrix.share(tp).size for matrix in shape.feed_forward(shape.expert_mlp))
    own = (shape.further_weights - shape.own_unsplit) // (shape.layers * tp)
    matrices = sum(matrix.share(tp).size for matrix in shape.matrices(routed)) + own
    vectors = shape.vectors(tp) + shape.own_unsplit // shape.layers
    return WeightCounts(matrices, routed * expert * shape.experts // layout.ep, vectors)


def stage_weights(job: Job, layout: Layout, stage: Stage) -> WeightCounts:
    tables = 1 if stage.is_first and stage.is_last and job.shape.tied else stage.is_first + stage.is_last
    matrices, experts, vectors = (
        tables * share_of(job, layout).vocab * job.shape.hidden,
        0,
        stage.is_last * job.shape.hidden,
    )
    for routed, count in stage.kinds:
        layer = layer_weights(job, layout, routed)
        matrices, experts, vectors = (
            matrices + count * layer.matrices,
            experts + count * layer.experts,
            vectors + count * layer.vectors,
        )
    return WeightCounts(matrices, experts, vectors)


def optimized_weights(job: Job, layout: Layout, weights: WeightCounts) -> float:
    """Count the weight elements whose optimizer state is on this device."""
    if job.runtime == "jax":
        return (weights.matrices + weights.experts) // layout.weight_shards + weights.vectors
    if layout.sharding == "none":
        return sum(weights)
    return (weights.matrices + weights.vectors + weights.experts * layout.ep) / (layout.dp * layout.cp)


def megatron_memory(job: Job, layout: Layout, stage: Stage) -> dict[str, float]:
    """Estimate Megatron's memory by cause.

    This assumes Transformer Engine's layers, flash attention, the fused cross-entropy and float32 gradients.
    """
    shape, share, width = job.shape, share_of(job, layout), job.compute_bytes
    weights = stage_weights(job, layout, stage)
    optimized = optimized_weights(job, layout, weights)
    held = optimized if layout.sharding == "fsdp" else sum(weights)
    saved = {routed: _megatron_saved(job, layout, share, routed) for routed, _ in stage.kinds}
    hidden = width * shape.hidden * share.between
    one_batch = sum(count * (hidden if layout.recompute == "full" else saved[routed]) for routed, count in stage.kinds)

    # The peak comes as a backward pass begins: in the output layer, or else in the last feed-forward layer.
    in_layer = hidden + width * (1 + shape.gated) * _feed_forward_elements(job, layout, share, stage.routed > 0)
    in_layer += max(saved.values()) if layout.recompute == "full" else 0
    gathered = width * shape.hidden * share.tokens * (2 if share.between < share.tokens else 0)
    in_output = width * share.vocab * (share.tokens + shape.hidden) + 3 * hidden + gathered
    # Gradients are summed in place, but autograd is still handed a tensor of each matrix's shape, which is kept.
    matrices = {matrix.share(layout.tp) for routed in saved for matrix in shape.matrices(routed)}
    matrices |= {matrix.share(layout.tp) for matrix in shape.feed_forward(shape.expert_mlp) if stage.routed}
    buffers = width * sum(matrix.size for matrix in matrices) + _WORKSPACE_BYTES
    if layout.sharding == "fsdp":  # One layer is in use, with its gradients, while the next is being gathered.
        buffers += (2 * width + 4) * max(sum(layer_weights(job, layout, routed)) for routed in saved)
    return {
        "weights": width * held,
        "gradients": 4 * held,
        "optimizer": (12 if width < 4 else 8) * optimized,
        "activations": one_batch,
        "backward pass": max(in_layer, stage.is_last * in_output),
        "buffers": buffers,
    }


def _megatron_saved(job: Job, layout: Layout, share: Share, routed: bool) -> float:
    """Return the bytes that one layer saves of one micro-batch for the backward pass."""
    shape = job.shape
    ranks = shape.latent.query_rank + shape.latent.key_value_rank if shape.latent else 0
    norms = 2 * (2 * shape.hidden + ranks) * share.between  # Each norm saves its input and its output.
    outputs = shape.out_width * (2 if layout.cp > 1 else 1)  # Saved both before and after an all-to-all.
    unnormed = shape.qk_norm * (shape.heads + shape.kv_heads) * shape.head_size
    attention = (shape.qkv_width + outputs + unnormed) * share.tokens / layout.tp
    feed_forward = (2 + shape.gated) * _feed_forward_elements(job, layout, share, routed)
    routing = routed * share.expert_rows * shape.hidden
    softmax_sums = 4 * shape.heads * share.tokens / layout.tp * (layout.recompute == "none")
    return job.compute_bytes * (norms + attention + feed_forward + routing) + softmax_sums


def jax_memory(job: Job, layout: Layout, stage: Stage, platform: str) -> dict[str, float]:
    """Estimate the memory of Stepstone's core by cause, as XLA allocates it."""
    shape, share = job.shape, share_of(job, layout)
    width = 4 if platform == "cpu" else job.compute_bytes  # On a CPU, XLA computes in float32.
    optimized, table = optimized_weights(job, layout, stage_weights(job, layout, stage)), share.vocab * shape.hidden
    saved = sum(count * jax_saved(job, layout, routed, width) for routed, count in stage.kinds)
    saved *= 1 + shape.predictors / shape.layers
    layer = max(sum(layer_weights(job, layout, routed)) for routed, _ in stage.kinds)
    in_layer = max(_jax_backward(job, layout, routed, width) for routed, _ in stage.kinds)
    in_layer += shape.own_working * max(_stock_saved(job, layout, "none", routed, width) for routed, _ in stage.kinds)
    if shape.delta_net:  # Its recurrence is in float32.
        in_layer += 4 * shape.delta_net.mixing_elements * share.tokens / layout.tp
    # Where layers differ in a pattern, one turn of the loop takes the saved values of the whole pattern from the stack.
    patterns = shape.window_pattern, shape.rope_pattern, shape.delta_pattern
    if (period := math.lcm(*map(len, patterns), shape.experts_every)) > 1:
        in_layer += saved * min(period / shape.layers, 1)
    # The loss has a chunk of logits and their gradient. It ends before the layers' gradients take up their room.
    logits = min(share.tokens, most_loss_tokens(share.vocab, platform)) * share.vocab
    trained = trained_weights(job, layout, optimized)
    in_loss = (4 + width) * logits + (4 + width) * table - 4 * trained
    if job.has_objective:  # Its gradient comes from JAX, which holds more copies of a chunk.
        in_loss += 8 * logits
    if job.adapter_weights:  # A layer's sums with the adapter, and their gradients, last only for that layer.
        in_layer += 8 * layer / layout.weight_shards
    # FSDP has a layer's gathered weights, their gradients before those are scattered, and the same for a table.
    gathered = (2 * width + 4) * layer + 4 * table if layout.weight_shards > 1 else width * layer
    return {
        "weights": job.weight_bytes * optimized + 4 * trained * bool(job.adapter_weights),
        "gradients": 4 * trained * (2 if micro_batches(job, layout) > 1 else 1),
        "optimizer": (8 + 4 * job.has_average) * trained,
        "activations": saved,
        "backward pass": max(in_layer, in_loss),
        "buffers": gathered,
    }


def trained_weights(job: Job, layout: Layout, optimized: float) -> float:
    """Count the elements on one device that have gradients. Half of an adapter is split along each of two axes."""
    return job.adapter_weights * (1 / layout.weight_shards + 1 / layout.tp) / 2 if job.adapter_weights else optimized


def with_frozen_model(own: dict[str, float], frozen: dict[str, float], job: Job, layout: Layout) -> dict[str, float]:
    """`frozen` is the memory that training the frozen model would take. It needs its weights, and a layer's room."""
    assert job.frozen
    share = share_of(job.of_frozen, layout)
    outputs = (job.compute_bytes * share.tokens + 4 * share.vocab * (layout.weight_shards > 1)) * job.frozen.hidden
    working = frozen["activations"] / job.frozen.layers + frozen["buffers"] / 2
    return own | {
        "frozen model": outputs + (0 if job.frozen_is_base else frozen["weights"]),
        "backward pass": max(own["backward pass"], working - own["buffers"]),
    }


def jax_saved(job: Job, layout: Layout, routed: bool, width: int) -> float:
    """Return the bytes that one layer saves of one micro-batch for the backward pass, as the core's `saving` says."""
    factor = job.shape.own_saved[("none", "selective", "full").index(layout.recompute)]
    return factor * _stock_saved(job, layout, layout.recompute, routed, width)


def _stock_saved(job: Job, layout: Layout, recompute: str, routed: bool, width: int) -> float:
    shape, tokens = job.shape, share_of(job, layout).tokens
    if recompute == "full":
        return width * tokens * shape.hidden
    dense, experts, _ = _jax_wide_elements(job, layout, routed)
    saves_operands = recompute == "none"
    wide = (1 + shape.gated) * (dense + experts) + saves_operands * dense
    return width * (_jax_narrow_elements(job, layout, saves_operands) + wide) + routed * 4 * tokens * shape.experts


def _jax_backward(job: Job, layout: Layout, routed: bool, width: int) -> float:
    """Return the bytes that one layer's backward pass works on. Its peak is in the dense part or in the experts."""
    dense, experts, rows = _jax_wide_elements(job, layout, routed)
    inputs = 1 + job.shape.gated  # The activation's inputs. The experts' gradients take their place.
    recomputed = inputs * (dense + experts) * (layout.recompute == "full")
    widest = max((2 * inputs + 1) * dense, (inputs + 1) * experts + 2 * rows + routed * recomputed)
    if routed and layout.ep > 1:  # The tokens that arrive and their two gradients, and the sums of further rounds.
        widest += 3 * exchanged(job, layout)[0] * job.shape.hidden + 2 * layer_weights(job, layout, routed).experts
    return width * (_jax_narrow_elements(job, layout, saves_operands=True) + widest)


def _jax_narrow_elements(job: Job, layout: Layout, saves_operands: bool) -> float:
    """Count what a layer saves outside its feed-forward part."""
    shape, tp = job.shape, layout.tp
    # The layer's input and attention's output; and the feed-forward output, if a norm follows it.
    count = (2 + (shape.norm_placement != "pre")) * shape.hidden + shape.qkv_width / tp
    if shape.latent:
        count += shape.latent.query_rank + shape.latent.key_value_rank + shape.latent.rope_size
    count += shape.attention_gate * shape.out_width / tp
    if delta := shape.delta_net:  # Layers that differ are averaged.
        projections = 2 * delta.key_width + 6 * delta.value_width - shape.qkv_width
        count += projections / tp * shape.delta_layers / shape.layers
    if saves_operands:
        count += 2 * shape.hidden * (shape.norm_placement in ("pre", "sandwich")) + shape.out_width / tp
        count += shape.qk_norm * (shape.heads + shape.kv_heads) * shape.head_size / tp
    return count * share_of(job, layout).tokens


def _jax_wide_elements(job: Job, layout: Layout, routed: bool) -> tuple[float, float, float]:
    """Count the elements of one inner activation of the dense part, of one of the experts, and of their input rows."""
    shape, share = job.shape, share_of(job, layout)
    rows = routed * (exchanged(job, layout)[1] + GPU_EXPERT_TILE * shape.experts // layout.ep)  # With their padding.
    dense = share.tokens * (shape.shared_mlp if routed else shape.mlp)
    return dense / layout.tp, rows * shape.expert_mlp / layout.tp, rows * shape.hidden


def _feed_forward_elements(job: Job, layout: Layout, share: Share, routed: bool) -> float:
    """Count this device's elements of one activation that has the feed-forward layer's inner width."""
    shape = job.shape
    rows = (
        share.tokens * shape.shared_mlp + share.expert_rows * shape.expert_mlp if routed else share.tokens * shape.mlp
    )
    return rows / layout.tp
