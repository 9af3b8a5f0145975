"""The settings of multi-token prediction."""

from dataclasses import dataclass

from infra import IdentityConfig
from infra.errors import require_int, require_number


@dataclass(frozen=True, kw_only=True)
class MultiToken(IdentityConfig):
    """DeepSeek-V3's multi-token prediction (arXiv 2412.19437). It acts only in training.

    Attributes:
        depth: How many further tokens are predicted. Each takes a stock block with the settings of the last layer.
        loss_weight: The factor on the mean of their cross-entropies.
    """

    depth: int = 1
    loss_weight: float = 0.3

    def check_config(self) -> None:
        require_int("multi_token.depth", self.depth)
        require_number("multi_token.loss_weight", self.loss_weight)


def depth_of(settings: MultiToken | None) -> int:
    return settings.depth if settings else 0
