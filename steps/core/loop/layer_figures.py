"""Give each figure that a step has measured the name of its layer, and find the first one that is not finite."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from steps.config.model.multi_token import depth_of
from steps.core.blocks.channels.reports import Report
from steps.core.model.transformer import Transformer
from steps.core.update.optimizer_step import StepMetrics
from steps.formats.spikes_file import Kind, Spike, name_of_layer

# In the order of the forward pass, each with its name in a sentence.
ACTIVATIONS = {"attention": "attention", "feed_forward": "feed-forward output", "output": "output"}
Figures = dict[str, dict[str, float]]  # By layer, in the order of the forward pass, and then by name.


class Culprit(NamedTuple):
    name: str  # Such as "the output of layer 2".
    layer: str
    figure: str | None


def spike_at(step: int, kind: Kind, what: str, culprit: Culprit | None, *, is_skipped: bool = False) -> Spike:
    if not culprit:
        return Spike(step, kind, what, is_skipped=is_skipped)
    return Spike(step, kind, f"{what}, first in {culprit.name}", culprit.layer, culprit.figure, is_skipped=is_skipped)


class LayerFigures:
    """A layer is named by its number, or is "embedding", "head" or "predictor_N"."""

    def __init__(self, model: Transformer) -> None:
        blocks = [str(number) for number in range(model.config.num_layers)]
        predictors = [f"predictor_{number}" for number in range(depth_of(model.config.multi_token))]
        self._layers = ["embedding", *blocks, "head", *predictors]
        groups = [[blocks[number] for number in group.numbers] for group in model.stacks.groups]
        self._reporters = groups + [[layer] for layer in ("embedding", "head", *predictors)]

        names, owners, is_trained = [], [], []  # These have an entry for each one of a `ByWeight`.
        declared = model.trained_params
        for (name, numbers, _), param in zip(model.named_weights(declared), jax.tree.leaves(declared), strict=True):
            end = "embedding" if name.startswith(("embedding", "positions", "own_embedding")) else "head"
            for layer in [[*blocks, *predictors][number] for number in numbers] or [end]:
                names.append(name.removeprefix("blocks.").removeprefix("predictors."))
                owners.append(self._layers.index(layer))
                is_trained.append(param.role != "state")
        self._names, self._owners, self._is_trained = names, np.array(owners), np.array(is_trained)
        self._trained_layers = np.unique(self._owners[self._is_trained]).tolist()

    def of(self, metrics: StepMetrics, *, is_measured: bool) -> Figures:
        """Only a step that `is_measured` has the norms of weights and updates, and the scores of attention."""
        if (squares := metrics.squares) is None:
            return {}
        figures: Figures = {layer: {} for layer in self._layers}
        for layers, report in zip(self._reporters, metrics.losses.reports, strict=True):
            for name, values in _columns_of(report, is_measured).items():
                for layer, value in zip(layers, values.tolist(), strict=True):
                    figures[layer][name] = value
        norms = {"grad_norm": squares.gradients}
        if is_measured:
            norms |= {"weight_norm": squares.weights, "update_norm": squares.updates}
        for name, by_weight in norms.items():
            by_layer = np.sqrt(np.bincount(self._owners, np.where(self._is_trained, by_weight, 0)))
            for index in self._trained_layers:
                figures[self._layers[index]][name] = float(by_layer[index])
        return figures

    def broken_weight(self, squares: Any) -> Culprit | None:
        """Return the first weight whose entry in `squares` is not finite."""
        return self._first_broken(squares, "the weight", "weight_norm", is_backward=False)

    def broken_value(self, metrics: StepMetrics, figures: Figures) -> Culprit | None:
        """Follow a step forward through the activations and the loss, and then back through the gradients."""
        if metrics.squares is None:
            return None
        for layer, own in figures.items():
            for name, words in ACTIVATIONS.items():
                if not math.isfinite(own.get(f"{name}_rms", 0)):
                    return Culprit(f"the {words} of {name_of_layer(layer)}", layer, f"{name}_rms")
        if not np.isfinite(metrics.losses.main):
            return Culprit("the head or the loss", "head", None)
        return self._first_broken(metrics.squares.gradients, "the gradient of", "grad_norm", is_backward=True)

    def _first_broken(self, squares: Any, kind: str, figure: str, *, is_backward: bool) -> Culprit | None:
        if not (broken := np.flatnonzero(~np.isfinite(squares)).tolist()):
            return None
        index = (max if is_backward else min)(broken, key=lambda each: (self._owners[each], each))
        layer = self._layers[self._owners[index]]
        place = "" if self._names[index].startswith(layer) else f" in {name_of_layer(layer)}"
        return Culprit(f"{kind} {self._names[index]}{place}", layer, figure)


def _columns_of(report: Report, is_measured: bool) -> dict[str, np.ndarray]:
    columns = {f"{name}_rms": np.sqrt(report.squares[name]) for name in ACTIVATIONS if name in report.squares}
    if is_measured and report.largest_score is not None:
        columns["max_attention_score"] = np.asarray(report.largest_score)
    for number, routing in enumerate(report.routings, 1):
        router, load = "router" if number == 1 else f"router{number}", np.asarray(routing.load)
        columns[f"{router}_max_load"] = load.max(axis=-1)
        columns[f"{router}_min_load"] = load.min(axis=-1)
        columns[f"{router}_entropy"] = -np.sum(load * np.log(np.where(load > 0, load, 1)), axis=-1)
    return columns
