"""The matrices of a model's blocks, by name. For a stock model this needs no JAX, and a test holds it to the core."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from steps.config.model.checks import GATED_ACTIVATIONS
from steps.config.model.multi_token import depth_of
from steps.config.model.settings import ModelConfig, measures_of

Sizes = dict[str, tuple[int, int]]  # The inputs and outputs of each matrix.


class NamedMatrix(NamedTuple):
    name: str
    inputs: int
    outputs: int
    copies: int  # One for each layer, and for each expert.


def matrices_of(model: ModelConfig) -> list[NamedMatrix]:
    if model.has_own_block:
        return [NamedMatrix(*each) for each in measures_of(model).matrices]
    copies, depth = Counter[tuple[str, int, int]](), depth_of(model.multi_token)
    layers = [("blocks", model.at_layer(number)) for number in range(model.num_layers)]
    for prefix, layer in layers + [("predictors.block", layers[-1][1])] * depth:
        for name, sizes, count in _of_block(layer):
            copies[f"{prefix}.{name}", *sizes] += count
    if depth:
        copies["predictors.join", 2 * model.hidden_dim, model.hidden_dim] = depth
    return [NamedMatrix(*key, count) for key, count in copies.items()]


def _of_block(layer: ModelConfig) -> Iterator[tuple[str, tuple[int, int], int]]:
    yield from ((f"attention.{name}", sizes, 1) for name, sizes in _of_attention(layer).items())
    parts = {"": (layer.intermediate_dim, 1)}
    if layer.num_experts:
        parts = {
            "experts.": (layer.expert_size, layer.num_experts),
            "shared.": (layer.shared_expert_intermediate_dim, 1),
        }
    for part, (width, count) in parts.items():
        names = ("gate", "up", "down") if layer.activation in GATED_ACTIVATIONS else ("up", "down")
        for name in names if width else ():
            sizes = (width, layer.hidden_dim) if name == "down" else (layer.hidden_dim, width)
            yield f"feed_forward.{part}{name}", sizes, count


def _of_attention(layer: ModelConfig) -> Sizes:
    hidden, queries, keys = layer.hidden_dim, layer.num_heads * layer.head_size, layer.kv_heads * layer.head_size
    if delta := layer.delta_net:
        widths = dict.fromkeys(["query", "key"], delta.key_width) | dict.fromkeys(["value", "gate"], delta.value_width)
        widths |= dict.fromkeys(["strength", "decay"], delta.value_heads)
        return {name: (hidden, width) for name, width in widths.items()} | {"out": (delta.value_width, hidden)}
    if not (latent := layer.latent_attention):
        sizes = {"query": (hidden, queries), "key": (hidden, keys), "value": (hidden, keys), "out": (queries, hidden)}
        return sizes | ({"output_gate": (hidden, queries)} if layer.attention_gate else {})
    rank, values = latent.query_rank, layer.num_heads * latent.value_size
    sizes = {"query_down": (hidden, rank), "query_up": (rank, queries)} if rank else {"query": (hidden, queries)}
    return sizes | {
        "key_value_down": (hidden, latent.key_value_rank + latent.rope_size),
        "key_value_up": (latent.key_value_rank, queries - layer.num_heads * latent.rope_size + values),
        "out": (values, hidden),
    }
