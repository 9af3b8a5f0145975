"""Check that a few steps of training change each layer's values by as much at every width, as μP promises."""

import html
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from executor import ExecutorStep, Hooks, IdentityConfig, InputError, runtime_field, this_output_path
from infra import ResourceConfig
from infra.errors import require_int
from infra.table import columns
from steps.config.loop_settings import EvalConfig
from steps.shipped import shipped_step
from steps.studies.figures import DASHES, figure_of, line
from steps.studies.outputs import write_findings, write_for_people
from steps.studies.scaling.rules import ScalingRules, checked_rules, scalable
from steps.training.config import TrainConfig, resolve
from steps.training.given_runs import after_mixtures, require_plain_training
from steps.training.train_step import train_step

_LARGEST_EXPONENT = 0.3  # Without μP, the change grows with the width's root or faster.
_LEAST_RANGE = 4


@dataclass(frozen=True)
class CoordinatesConfig(IdentityConfig):
    configs: list[TrainConfig]  # The narrowest first.
    steps: int
    output_path: str = runtime_field(default=this_output_path())

    def check_config(self) -> None:
        for config in self.configs:
            config.check_config()


@after_mixtures
def coordinate_check_step(
    name: str,
    config: TrainConfig,
    widths: Iterable[int],
    *,
    steps: int = 4,
    rules: ScalingRules | None = None,
    **options: Any,
) -> ExecutorStep:
    """Make a step that trains `config` for a few `steps` at each of the `widths`, and writes `coordinates.json`.

    The check passes if the change in every layer's output, and in the logits, is about the same at all widths. It runs
    on a CPU, at the config's peak learning rate. `rules` widen the model, which keeps its depth.
    """
    require_int("steps", steps)
    given = list(widths) if isinstance(widths, Iterable) else [widths]
    for width in given:
        require_int("a width", width)
    if not given or max(given) < _LEAST_RANGE * min(given):
        raise InputError(f"the largest width must be {_LEAST_RANGE} times the smallest or more, and they are {given}")
    config, rules = scalable(config), replace(checked_rules(rules), depth_exponent=0)
    require_plain_training(config, "coordinate_check_step")

    def at_width(width: int) -> TrainConfig:
        wide = replace(config, model=rules.model_at(config.model, width))
        wide = train_step(name, wide, resources=ResourceConfig()).config
        return replace(wide, data=replace(wide.data, validation={}), eval=EvalConfig())

    work = CoordinatesConfig([at_width(width) for width in sorted(set(given))], steps)
    hooks = Hooks(check_config=CoordinatesConfig.check_config)
    return shipped_step(name, _check, work, options, hooks=hooks, uses_core=True)


def _check(config: CoordinatesConfig) -> None:
    from steps.core.mesh.hosts import start_jax

    start_jax(ResourceConfig())
    from steps.core.probe import measure_changes

    runs = [resolve(each) for each in config.configs]
    widths = [run.update.model.hidden_dim for run in runs]
    measured = [measure_changes(run.update, run.data, config.steps) for run in runs]
    if not all(math.isfinite(change) for each in measured for change in each.values()):
        raise InputError("training diverged within the steps of the check; lower the learning rate")
    # A place that does not change at all, such as a frozen embedding, has nothing to check.
    changes = {place: row for place in measured[0] if all(row := [each.get(place, 0) for each in measured])}
    if not changes:
        raise InputError("training changed nothing within the steps of the check; raise the learning rate")
    logs = [math.log(width) for width in widths]
    exponents = {
        place: statistics.linear_regression(logs, [*map(math.log, row)]).slope for place, row in changes.items()
    }
    worst = max(exponents, key=lambda place: abs(exponents[place]))
    passed = abs(exponents[worst]) <= _LARGEST_EXPONENT
    headline = (
        f"The coordinate check {'passes' if passed else 'fails'}: the change in {worst} goes with the width to the "
        f"power {exponents[worst]:.2f}, which is the furthest from 0, and {_LARGEST_EXPONENT} is allowed."
    )
    found = {"passed": passed, "widths": widths, "changes": changes, "exponents": exponents, "headline": [headline]}
    write_findings(config.output_path, "coordinates.json", found)
    write_for_people(config.output_path, [*_table(found), headline], {"coordinates": _figure(found)})


def _table(found: dict[str, Any]) -> list[str]:
    rows = [("RMS of the change, at width", *map(str, found["widths"]), "power")]
    for place, row in found["changes"].items():
        rows.append((place, *(f"{change:.3g}" for change in row), f"{found['exponents'][place]:.2f}"))
    return columns(rows)


def _figure(found: dict[str, Any]) -> dict[str, Any]:
    traces = [
        line(found["widths"], row, number, DASHES[number // 6 % len(DASHES)], name=html.escape(place))
        for number, (place, row) in enumerate(found["changes"].items())
    ]
    figure = figure_of("Coordinate check: flat lines pass", "width", "RMS of the change", traces)
    figure["layout"]["xaxis"]["tickvals"] = found["widths"]
    figure["layout"]["yaxis"]["type"] = "log"
    return figure
