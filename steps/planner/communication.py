"""The seconds that one device spends in collectives, by cause.

FSDP's collectives within the layers overlap with computation, and no others do.
As in Megatron and the core, tensor parallelism is among neighbours, and pipeline stages lie farthest apart.
"""

import math

from steps.planner.hardware import Hardware
from steps.planner.kernel_sizes import exchanges_gradients
from steps.planner.layout import Job, Layout, exchanged, key_value_heads, share_of
from steps.planner.memory import WeightCounts, layer_weights

# The smallest slice whose rings are closed, by the axes of the torus: 16 × 16, and 4 × 4 × 4.
_SMALLEST_CLOSED_TORUS = {2: 256, 3: 64}


def collective(hardware: Hardware, size: float, members: int, stride: int, *, all_to_all: bool = False) -> float:
    """Time an all-gather, reduce-scatter or all-to-all of `size` bytes in total, among ranks `stride` apart."""
    if members == 1 or not size:
        return 0.0
    link = next((link for link in hardware.links if link.devices >= members * stride), hardware.links[-1])
    rings, hops = _on_torus(hardware, members) if hardware.torus_axes else (1.0, members - 1.0)
    seconds = size * (members - 1) / members / (rings * link.bytes_per_second)
    if members * stride > link.devices:
        # A ring shares the network ports of all its members on a node. In an all-to-all, each member uses its own.
        local = max(link.devices // stride, 1)
        leaving = size * (members - local) / members if all_to_all else size * (members - 1) / members / local
        seconds = max(seconds, leaving / hardware.network_bytes_per_second)
    return seconds + link.seconds + link.seconds_per_peer * hops


def _on_torus(hardware: Hardware, members: int) -> tuple[float, float]:
    """Return how many rings a collective uses at once, and its longest path.

    A group uses the links of as many axes as it takes to hold it. A ring that is not closed carries half as much.
    """
    chips, most = max(hardware.devices_per_node, 2), hardware.torus_axes
    axes = min(max(most * math.log(members, chips), 1), most)
    is_closed = chips >= _SMALLEST_CLOSED_TORUS.get(most, 0)
    return axes if is_closed else axes / 2, axes * (members ** (1 / axes) - 1)


def layer_communication(job: Job, layout: Layout, hardware: Hardware, routed: bool, busy: float) -> dict[str, float]:
    """Return the seconds that one layer's collectives add to the `busy` seconds of its kernels, by cause."""
    shape, share, tp, width = job.shape, share_of(job, layout), layout.tp, job.compute_bytes
    passes, hidden = 3 if layout.recompute == "full" else 2, width * share.tokens * shape.hidden
    # Attention and feed-forward each gather and scatter once per pass. With sequence parallelism, the backward pass
    # gathers their inputs again.
    count = 4 * passes + 2 * (share.between < share.tokens)
    if job.runtime == "jax" and layout.recompute == "full":  # The core does not recompute the layer's own output.
        count -= 2
    seconds = {"tensor parallel": count * collective(hardware, hidden, tp, 1)}
    if layout.cp > 1:
        kv_heads = key_value_heads(job, layout) * tp * layout.cp
        heads = shape.heads * shape.head_size, kv_heads * shape.head_size, kv_heads * shape.value_size, shape.out_width
        each = (
            collective(hardware, width * share.tokens * size / tp, layout.cp, tp, all_to_all=True) for size in heads
        )
        seconds["context parallel"] = (passes + (layout.recompute == "selective")) * sum(each)
    if routed and job.runtime == "jax":
        # Each pass sends tokens out and back, and the backward pass also sends their inputs again.
        sent = width * exchanged(job, layout)[0] * shape.hidden
        seconds["expert parallel"] = 5 * collective(hardware, sent, layout.ep, tp * layout.cp, all_to_all=True)
    elif routed:
        rows = width * share.expert_rows * shape.hidden
        seconds["expert parallel"] = 2 * passes * collective(hardware, rows / tp, layout.ep, tp, all_to_all=True)
        seconds["tensor parallel"] += 2 * passes * collective(hardware, rows, tp, 1)
    # Overlap is not perfect: the two share the chip's memory and cores, and each waits for the other at times.
    gathering = weight_gathering(job, layout, hardware, layer_weights(job, layout, routed))
    return seconds | {"data parallel": gathering if hardware.kind == "cpu" else math.hypot(busy, gathering) - busy}


def table_communication(job: Job, layout: Layout, hardware: Hardware) -> dict[str, float]:
    """Return the seconds of the embedding's or the output layer's collectives for one micro-batch, by cause."""
    share, hidden = share_of(job, layout), job.shape.hidden
    return {
        "tensor parallel": 3 * collective(hardware, job.compute_bytes * share.tokens * hidden, layout.tp, 1),
        "data parallel": weight_gathering(job, layout, hardware, WeightCounts(share.vocab * hidden, 0, 0)),
    }


def weight_gathering(job: Job, layout: Layout, hardware: Hardware, weights: WeightCounts) -> float:
    """Time FSDP's collectives for one micro-batch: each pass gathers `weights`, and gradients are scattered."""
    if job.runtime == "jax":
        back = job.compute_bytes if exchanges_gradients(hardware.kind, layout.weight_shards) else 4
        sizes = (width * (weights.matrices + weights.experts) for width in (job.compute_bytes, job.compute_bytes, back))
        return sum(collective(hardware, size, layout.weight_shards, layout.tp * layout.ep) for size in sizes)
    if layout.sharding != "fsdp":
        return 0.0
    return 2 * _over_replicas(layout, hardware, weights, job.compute_bytes) + _over_replicas(
        layout, hardware, weights, 4
    )


def gradient_sync(job: Job, layout: Layout, hardware: Hardware, weights: WeightCounts) -> float:
    """Return the seconds spent on synchronising gradients and weights among replicas, once per step."""
    if job.runtime == "jax":
        shards = layout.weight_shards
        inner = layout.tp * layout.ep * shards
        across = collective(hardware, 4 * sum(weights) / shards, layout.devices // inner, inner)
        return 2 * (across + collective(hardware, 4 * weights.matrices / shards, layout.ep, layout.tp * layout.cp))
    if layout.sharding == "fsdp":
        return 0.0
    returned_bytes = job.compute_bytes if layout.sharding == "optimizer" else 4
    return _over_replicas(layout, hardware, weights, 4) + _over_replicas(layout, hardware, weights, returned_bytes)


def stage_to_stage(job: Job, layout: Layout, hardware: Hardware) -> float:
    """Return the seconds to send a micro-batch's activations to the next stage, and their gradient back."""
    size = job.compute_bytes * share_of(job, layout).between * job.shape.hidden
    return 2 * collective(hardware, 2 * size, 2, layout.devices // layout.pp) if layout.pp > 1 else 0.0


def _over_replicas(layout: Layout, hardware: Hardware, weights: WeightCounts, width: int) -> float:
    replicas = layout.dp * layout.cp
    shared = collective(hardware, width * (weights.matrices + weights.vectors), replicas, layout.tp)
    return shared + collective(hardware, width * weights.experts, replicas // layout.ep, layout.tp * layout.ep)
