"""The names with which users build a block or an objective of their own. Most are in `steps.core.blocks`."""

from steps.core.axes import param, sum_over
from steps.core.blocks.block import Block
from steps.core.blocks.channels.reports import Routing
from steps.core.blocks.context import Context
from steps.core.blocks.delta_net import GatedDeltaNet
from steps.core.blocks.ends import Embedding, Head, Logits, Table
from steps.core.blocks.feed_forward import Mlp, Moe
from steps.core.blocks.latent_attention import LatentAttention
from steps.core.blocks.primitives import Hidden, Norm, linear, rms_norm
from steps.core.blocks.self_attention import Attention
from steps.core.model.predictions import Predictions

__all__ = [
    "Attention",
    "Block",
    "Context",
    "Embedding",
    "GatedDeltaNet",
    "Head",
    "Hidden",
    "LatentAttention",
    "Logits",
    "Mlp",
    "Moe",
    "Norm",
    "Predictions",
    "Routing",
    "Table",
    "linear",
    "param",
    "rms_norm",
    "sum_over",
]
