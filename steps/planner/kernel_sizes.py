"""The block and chunk sizes of the core's kernels. The planner uses the same sizes in its estimates."""

import math

GPU_EXPERT_TILE = 128
TPU_LANES = 128

_EXCHANGE_ROOM = 1.5  # As a multiple of an even load.
_SMALLEST_QUOTA = 256


def attention_block(platform: str) -> int:
    """About how many keys the platform's usual kernel takes at once."""
    return 512 if platform == "tpu" else 128


def exchange_quota(assignments: int, peers: int) -> int:
    """Return how many of its assignments a device can send to one other along the expert axis in a round."""
    return min(max(math.ceil(_EXCHANGE_ROOM * assignments / peers), _SMALLEST_QUOTA), assignments)


def most_loss_tokens(vocab: int, platform: str) -> int:
    return max(256, (2**23 if platform == "cpu" else 2**28) // vocab)
