"""The block and chunk sizes of the core's kernels. The planner uses the same sizes in its estimates."""

import math

GPU_EXPERT_TILE = 128
TPU_LANES = 128

_EXCHANGE_ROOM = 1.5  # As a multiple of an even load.
_SMALLEST_QUOTA = 256


def attention_block(platform: str) -> int:
    """About how many keys the platform's usual kernel takes at once."""
    return 512 if platform == "tpu" else 128


def unrolls_layers(platform: str, layers: int, recompute: str) -> bool:
    """Whether each layer is compiled by itself. That takes longer, but a loop copies all that it saves into stacks."""
    if platform == "gpu":
        return layers <= 32 and recompute != "full"
    return platform == "cpu" and layers <= 4 and recompute == "none"


def exchanges_gradients(platform: str, shards: int) -> bool:
    """Whether FSDP sends 16-bit gradients by all-to-all, and sums them in float32 where they arrive.

    That is half the traffic of a reduce-scatter in float32. But among many hosts, or on a torus, a ring carries more.
    """
    return platform != "tpu" and shards <= 8


def exchange_quota(assignments: int, peers: int) -> int:
    """Return how many of its assignments a device can send to one other along the expert axis in a round."""
    return min(max(math.ceil(_EXCHANGE_ROOM * assignments / peers), _SMALLEST_QUOTA), assignments)


def most_loss_tokens(vocab: int, platform: str) -> int:
    return max(256, (2**23 if platform == "cpu" else 2**28) // vocab)
