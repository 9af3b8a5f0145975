"""Choose the best of many runs, and search for a learning rate."""

import itertools
import math
import statistics
from dataclasses import replace
from fractions import Fraction
from typing import Any

from executor import Decision, ExecutorStep, Finished, InputError, search_step
from executor.search import Deciding
from infra.errors import require_int, require_number, require_type
from infra.table import columns
from steps.studies.candidates import Metric, Reading, await_reading, check_metric, kind_of, stands_for
from steps.studies.sweep import grid
from steps.training.config import TrainConfig
from steps.training.given_runs import (
    Runs,
    after_mixtures,
    after_searches,
    by_label,
    plain_config,
    require_held_out,
)
from steps.training.train_step import train_step

_RATES_BY_DEFAULT = 10


@after_searches
def best_step(
    name: str, runs: Runs, *, metric: Metric = "eval/loss", maximize: bool = False, description: str | None = None
) -> ExecutorStep:
    """Make a search that stands for the run whose final `metric` is best.

    Runs whose held-out scores do not compare are scored again on the text that they have in common, in bits per byte
    if their tokenizers differ. A label with several seeds is scored by their median, and its first run that did not
    diverge is chosen.

    Args:
        runs: Training steps by label, or steps that each score one run: `task_step`, `evaluate_step`, or your own that
            return a number or a dict of numbers. The search stands for the run whose final weights the best one scored,
            or else for that step itself.
        metric: A name, such as "arc/acc", or a function from the dict of a run's figures to a number.
        maximize: Whether the highest is best, for a metric whose direction is not known.
    """
    groups = by_label(runs, "best_step")
    steps = list(itertools.chain(*groups.values()))
    for step in steps:
        require_type("a candidate of best_step", step, ExecutorStep)
    if len(kinds := sorted(set(map(kind_of, steps)))) > 1:
        raise InputError(f"best_step ranks steps of one kind, not {' and '.join(kinds)}; make a search for each")
    check_metric(steps, metric, maximize)

    def decide() -> Deciding:
        finished = yield groups
        reading = yield from await_reading(list(itertools.chain(*finished.values())), metric)
        return _Scores(finished, reading, maximize).decision()

    return search_step(name, decide, description)


@after_mixtures
def learning_rate_search(
    name: str,
    config: TrainConfig,
    *,
    step: float = 2,
    threshold: float = 0.05,
    reps: int = 1,
    max_trials: int | None = None,
    metric: str = "eval/loss",
    **options: Any,
) -> ExecutorStep:
    """Make a search that stands for the best run at the config's learning rate times 1, `step`, `step`², and so on.

    Each rate is run with `reps` seeds. The search stops when a rate's median `metric` is not finite or exceeds the best
    by more than `threshold`, or before it would pass `max_trials` runs (by default ten rates' worth).
    """
    plain = plain_config(config, "a search")
    require_number("step, the factor between rates,", step, low=1.001)
    require_number("threshold", threshold)
    require_int("reps", reps)
    if "seeds" in options:
        raise InputError(f"a search calls its seeds repetitions; pass reps={options['seeds']!r}")
    cap = _RATES_BY_DEFAULT * reps if max_trials is None else max_trials
    require_int("max_trials, which counts each of the reps,", cap, minimum=reps)
    require_number("the first learning_rate", first := plain.optimizer.learning_rate, low=1e-30)
    if metric.startswith("eval"):
        require_held_out(plain, name, metric)

    def decide() -> Deciding:
        finished: dict[str, list[Finished]] = {}
        for power in range(cap // reps):
            # Multiply exact decimals, so that 0.1 × 3 gives 0.3.
            rate = float(Fraction(str(first)) * Fraction(str(step)) ** power)
            finished |= yield grid(name, config, {"optimizer.learning_rate": [rate]}, seeds=reps, **options)
            scores = _Scores(finished, (yield from await_reading(list(itertools.chain(*finished.values())), metric)))
            *_, last = scores.medians.values()
            if last == math.inf or last > scores.medians[scores.best] + threshold:
                break
        lowest, highest = next(iter(scores.medians)), next(reversed(scores.medians))
        warnings = []
        if scores.best == lowest:
            warnings.append(f"the best rate is the lowest tried; start below {first:g}")
        if scores.best == highest:
            warnings.append(f"the best rate is the highest tried; raise max_trials above {cap}")
        return scores.decision(*warnings)

    return replace(search_step(name, decide), like=train_step(name, config, **options))  # type: ignore[call-arg]


class _Scores:
    """The score of each run, and the median for each label.

    Lower is better: a metric to maximise is negated, and a run that diverged scores infinity.
    """

    def __init__(self, runs: dict[str, list[Finished]], reading: Reading, maximize: bool = False) -> None:
        self._metric = reading.metric
        self._sign = reading.sign(maximize)
        signed = {step: self._sign * score for step, score in reading.scores.items()}
        self._scores = {
            label: {run.step: signed.get(run.step, math.inf) for run in group} for label, group in runs.items()
        }
        self.medians = {label: statistics.median(scores.values()) for label, scores in self._scores.items()}

    @property
    def best(self) -> str:
        return min(self.medians, key=self.medians.__getitem__)

    def decision(self, *warnings: str) -> Decision:
        if self.medians[best := self.best] == math.inf:
            raise InputError(
                f"there is no best, since all of {', '.join(self.medians)} diverged; lower the learning rate"
            )
        several = any(len(scores) > 1 for scores in self._scores.values())
        rows = [("run", f"median {self._metric}", "each seed", "") if several else ("run", self._metric, "", "")]
        for label, scores in self._scores.items():
            each = " ".join(map(self._format, scores.values())) if several else ""
            rows.append((label, self._format(self.medians[label]), each, "best" if label == best else ""))
        winner = next(step for step, score in self._scores[best].items() if score < math.inf)
        finite = [(step, score) for each in self._scores.values() for step, score in each.items() if score < math.inf]
        by_run = {stands_for(step): self._sign * score for step, score in finite}
        return Decision(stands_for(winner), "\n".join(columns(rows)), warnings, self._metric, by_run)

    def _format(self, score: float) -> str:
        return "diverged" if score == math.inf else f"{self._sign * score:.4f}"
