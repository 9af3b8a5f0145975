"""What is trained, how it is laid over devices, and which layouts a runtime allows."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from infra import IdentityConfig, InputError, added_field
from infra.errors import require_choice, require_int
from steps.planner.kernel_sizes import exchange_quota
from steps.planner.shape import Shape

RUNTIMES = ("jax", "megatron")
RECOMPUTE = ("none", "selective", "full")
SHARDING = ("none", "optimizer", "fsdp")


@dataclass(frozen=True, kw_only=True)
class Job(IdentityConfig):
    """What is to be trained, whatever the layout. `runtime` is "jax" for our own core, or "megatron"."""

    shape: Shape
    seq_len: int
    global_batch: int
    runtime: str = "jax"
    steps: int | None = None
    compute_bytes: int = 2
    # Each device's share of the vocabulary is padded to a multiple of this. The default for `megatron` is 128.
    vocab_multiple: int | None = None
    # Only the `jax` runtime uses the fields below.
    weight_bytes: int = 4
    has_average: bool = False
    adapter_weights: int = added_field(0)  # If not 0, only so many are trained.
    has_objective: bool = added_field(False)  # If so, the backward pass computes the logits again.
    frozen: Shape | None = added_field(None)  # A teacher or a reference, which makes a forward pass on each batch.
    frozen_is_base: bool = added_field(False)  # Whether its weights are those under the adapter.
    has_float8: bool = added_field(False)  # Whether the blocks' matmuls are in FP8, except those of routed experts.

    @property
    def of_frozen(self) -> "Job":
        """The job of training the frozen model, from whose costs those of its forward pass are taken."""
        assert self.frozen
        return replace(self, shape=self.frozen, frozen=None, adapter_weights=0, has_objective=False, has_float8=False)

    @property
    def flops_per_token(self) -> int:
        frozen = self.frozen.flops_per_token(self.seq_len) if self.frozen else 0
        return 3 * self.shape.flops_per_token(self.seq_len) + frozen

    def check_config(self) -> None:
        self.shape.check_config()
        require_choice("runtime", self.runtime, RUNTIMES)
        if self.has_float8 and self.runtime != "jax":
            raise InputError(f"FP8 is planned only for Stepstone's core, not for {self.runtime}; use the runtime jax")
        for name in ("seq_len", "global_batch", "steps", "vocab_multiple"):
            if getattr(self, name) is not None:
                require_int(name, getattr(self, name))


class Layout(NamedTuple):
    """How a job is spread over devices.

    Experts are spread over devices that otherwise work on different data, so `ep` takes no devices of its own.
    """

    devices: int
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    micro_batch: int = 1
    recompute: str = "none"
    sharding: str = "optimizer"  # For `megatron`: what is sharded over all replicas.
    sequence_parallel: bool = True  # For `megatron`.
    fsdp: int = 1  # For `jax`: the size of that mesh axis.
    stage_layers: tuple[int, ...] | None = None  # The number of layers in each pipeline stage; None splits them evenly.

    @property
    def dp(self) -> int:
        return self.devices // (self.tp * self.pp * self.cp)

    @property
    def weight_shards(self) -> int:
        """For `jax`: the number of devices from which a layer's weights are gathered."""
        return self.fsdp * self.cp


class Stage(NamedTuple):
    dense: int
    routed: int
    is_first: bool
    is_last: bool

    @property
    def kinds(self) -> list[tuple[bool, int]]:
        """The kinds of layer in this stage, as pairs of whether they are routed and how many there are."""
        return [(routed, count) for routed, count in ((False, self.dense), (True, self.routed)) if count]


class Share(NamedTuple):
    """One device's part of one micro-batch."""

    tokens: int
    between: float  # The tokens on this device between attention and feed-forward; fewer with sequence parallelism.
    expert_rows: float
    vocab: int


def share_of(job: Job, layout: Layout) -> Share:
    shape, tokens, is_megatron = job.shape, layout.micro_batch * job.seq_len // layout.cp, job.runtime == "megatron"
    between = tokens / layout.tp if is_megatron and layout.sequence_parallel else tokens
    multiple = job.vocab_multiple or (128 if is_megatron else 1)
    vocab = math.ceil(shape.vocab_size / (multiple * layout.tp)) * multiple
    return Share(tokens, between, tokens * shape.experts_per_token, vocab)


def exchanged(job: Job, layout: Layout) -> tuple[int, int]:
    """For the core: return the tokens that a device's buffers hold for its experts, and their most assignments."""
    share = share_of(job, layout)
    quota = exchange_quota(int(share.expert_rows), layout.ep)
    return layout.ep * min(quota, share.tokens), layout.ep * quota


def key_value_heads(job: Job, layout: Layout) -> float:
    """Return the key-value heads that a device attends with. The core repeats them if they do not divide."""
    return math.lcm(job.shape.kv_heads // layout.tp, layout.cp) / layout.cp


def micro_batches(job: Job, layout: Layout) -> int:
    return job.global_batch // (layout.dp * layout.micro_batch)


def stages_of(shape: Shape, layout: Layout) -> list[Stage]:
    counts = layout.stage_layers or [shape.layers // layout.pp] * layout.pp
    routed = [
        shape.routed_among(end - count, count) for count, end in zip(counts, itertools.accumulate(counts), strict=True)
    ]
    return [Stage(counts[at] - routed[at], routed[at], at == 0, at == layout.pp - 1) for at in range(layout.pp)]


def objection(job: Job, layout: Layout) -> str | None:
    """Return the reason why the runtime would refuse this layout, or None if it is allowed."""
    shape, (devices, tp, pp, cp, ep, micro_batch) = job.shape, layout[:6]
    is_jax, delta = job.runtime == "jax", shape.delta_net
    if is_jax and pp > 1:
        return "Stepstone's core has no pipeline parallelism; plan for megatron"
    if layout.stage_layers and (len(layout.stage_layers), sum(layout.stage_layers)) != (pp, shape.layers):
        return f"the stages' layers must be {pp} numbers that add up to {shape.layers}, not {layout.stage_layers}"
    if ep > 1 and not shape.experts:
        return f"ep is {ep}, but the model has no experts; use 1"
    # The core repeats key-value heads for the context axis, and shards the weights along it.
    over_keys = ("tp", tp) if is_jax else ("tp × cp", tp * cp)
    rules = (
        ("devices", devices, "tp × pp × cp", tp * pp * cp),
        ("devices", devices, "tp × pp × ep", tp * pp * ep),
        ("devices", devices, "tp × cp × ep × fsdp", tp * cp * ep * layout.fsdp if is_jax else 1),
        ("layers", 0 if layout.stage_layers else shape.layers, "pp", pp),
        ("key-value heads", shape.kv_heads, *over_keys),
        ("heads", shape.heads, "tp × cp", tp * cp),
        ("DeltaNet's key heads", delta.key_heads if delta else 0, *over_keys),
        ("DeltaNet's value heads", delta.value_heads if delta else 0, "tp × cp", tp * cp),
        ("feed-forward width", math.gcd(shape.mlp, shape.expert_mlp, shape.shared_mlp), "tp", tp),
        ("hidden size", shape.hidden, "fsdp × cp", layout.weight_shards if is_jax else 1),
        ("experts", shape.experts, "ep", ep),
        ("sequence length", job.seq_len, *(("cp", cp) if is_jax or cp == 1 else ("2 × cp", 2 * cp))),
        ("global batch", job.global_batch, "data-parallel size × micro-batch", max(layout.dp, 1) * micro_batch),
    )
    for what, amount, by, ways in rules:
        if amount % ways:
            return f"{what} ({amount}) must be a multiple of {by} ({ways}); change one of them"
    if job.frozen and (problem := objection(job.of_frozen, layout)):
        return f"in the teacher or reference, {problem}"
    return None
