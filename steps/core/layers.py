"""The names with which users build a block of their own. The code is in `steps.core.blocks`."""

from steps.core.axes import param, sum_over
from steps.core.blocks.block import Block
from steps.core.blocks.context import Context, Routing
from steps.core.blocks.feed_forward import Mlp, Moe
from steps.core.blocks.latent_attention import LatentAttention
from steps.core.blocks.primitives import Hidden, Norm, linear, rms_norm
from steps.core.blocks.self_attention import Attention

__all__ = [
    "Attention",
    "Block",
    "Context",
    "Hidden",
    "LatentAttention",
    "Mlp",
    "Moe",
    "Norm",
    "Routing",
    "linear",
    "param",
    "rms_norm",
    "sum_over",
]
