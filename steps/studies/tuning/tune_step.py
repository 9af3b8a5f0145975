"""Tune some settings of one config, as a search."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from executor import Decision, ExecutorStep, IdentityConfig, InputError, runtime_field, search_step, this_output_path
from executor.search import Deciding
from steps.shipped import shipped_step
from steps.studies.candidates import Metric, check_metric, require_logged
from steps.studies.outputs import write_figures, write_findings
from steps.studies.tuning.findings import limit_warnings, summarise_tuning, tuning_figures
from steps.studies.tuning.rounds import Tuning, most_trials_for, tune_side_by_side
from steps.studies.tuning.space import Space
from steps.training.config import TrainConfig
from steps.training.given_runs import after_mixtures


@dataclass(frozen=True)
class TuningConfig(IdentityConfig):
    findings: Mapping[str, Any]
    output_path: str = runtime_field(default=this_output_path())


@after_mixtures
def tune_step(
    name: str,
    config: TrainConfig,
    settings: Sequence[str],
    *,
    metric: Metric = "eval/loss",
    maximize: bool = False,
    max_trials: int | None = None,
    **options: Any,
) -> ExecutorStep:
    """Make a search that tunes the `settings` of `config`, given by dotted name, and stands for its best run.

    It starts from the config's own values, and stops when no further trial promises a gain. With another `batch_size`,
    a trial trains on the same number of tokens. The step `NAME/tuning` holds `tuning.json`.

    Args:
        metric: As for `best_step`, with `maximize`.
        max_trials: By default ten, and ten more for each setting.
        options: Those of `train_step`, for the trials.
    """
    space = Space.of(config, settings, options)
    most_trials = most_trials_for(len(settings), max_trials)
    check_metric([first := space.run_at(name, space.start)], metric, maximize)
    require_logged(first, metric)

    def decide() -> Deciding:
        tuning = Tuning(name, space, space.start, metric=metric, maximize=maximize)
        yield from tune_side_by_side([[tuning]], most_trials)
        if tuning.has_only_diverged:
            raise InputError(f"all {len(tuning.runs)} trials of {name} diverged; start from a lower learning rate")
        found = tuning.findings()
        yield shipped_step(f"{name}/tuning", _write, TuningConfig(found), {})
        warnings = list(limit_warnings(found))
        if not found["is_finished"]:
            warnings.append(f"the tuning was cut short; raise max_trials above {most_trials}")
        best = tuning.runs[tuple(found["best"][setting.name] for setting in space.settings)]
        return Decision(best.step, "\n".join(summarise_tuning(found)), warnings)

    return replace(search_step(name, decide), like=first)  # type: ignore[call-arg]


def _write(config: TuningConfig) -> None:
    write_findings(config.output_path, "tuning.json", dict(config.findings))
    write_figures(config.output_path, tuning_figures({"trials": dict(config.findings)}))
