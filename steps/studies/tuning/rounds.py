"""Run tunings round by round, as a part of a search's function.

The tuner needs NumPy, which a plan does not load, so each of its answers is a small step. That also makes a replay
propose the very trials that were paid for, on any machine and in any later release.
"""

import itertools
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

from executor import ExecutorStep, Finished, IdentityConfig, runtime_field, this_output_path
from infra.errors import require_int
from steps.formats.run_result import require_result
from steps.shipped import shipped_step
from steps.studies.candidates import Metric, await_reading
from steps.studies.outputs import read_findings, write_findings
from steps.studies.tuning.settings import Setting, Trial, Values, moved
from steps.studies.tuning.space import Space
from steps.training.given_runs import config_of

_ADVICE_FILE = "advice.json"


@dataclass(frozen=True)
class AdviceConfig(IdentityConfig):
    settings: tuple[Setting, ...]
    trials: list[Trial]
    only_check: bool
    at_least: int
    output_path: str = runtime_field(default=this_output_path())


@dataclass(eq=False)
class Tuning:
    """One tuning, and how far it has come. With `is_check`, it ends once worse trials surround the best one."""

    name: str
    space: Space
    start: Values
    is_check: bool = False
    metric: Metric = "eval/loss"
    maximize: bool = False
    runs: dict[Values, Finished] = field(default_factory=dict)
    _trials: list[Trial] = field(default_factory=list)
    _advice: dict[str, Any] = field(default_factory=dict)
    _shown: tuple[str, int] = ("", 1)  # The metric's name, and the sign that has made a loss of it.

    def first_round(self) -> list[Values]:
        settings = self.space.settings
        strides = itertools.product(range(len(settings)), (-1, 1))
        wanted = list(dict.fromkeys([self.start, *(moved(settings, self.start, {axis: by}) for axis, by in strides)]))
        return self.first_round() if self._narrows_for(wanted) else wanted

    @property
    def has_only_diverged(self) -> bool:
        return all(trial.loss is None for trial in self._trials)

    @property
    def next_trials(self) -> list[Values]:
        return [tuple(values) for values in self._advice["next"]]

    def read_losses(self) -> Generator[Any, Any, None]:
        reading = yield from await_reading(list(self.runs.values()), self.metric)
        sign = reading.sign(self.maximize)
        losses = {step: sign * score for step, score in reading.scores.items()}
        self._trials = [Trial(values, losses.get(run.step)) for values, run in self.runs.items()]
        self._shown = reading.metric, sign

    def advice_step(self, at_least: int = 0) -> ExecutorStep:
        config = AdviceConfig(self.space.settings, self._trials, self.is_check, at_least)
        name = f"{self.name}/after-{len(self.runs)}-trials" + f"-{at_least}-more" * bool(at_least)
        return shipped_step(name, _advise, config, {})

    def take_advice(self, folder: str) -> bool:
        """Return whether the devices can run what it proposes. If they cannot, the tuner must be asked again."""
        self._advice = read_findings(folder, _ADVICE_FILE)
        found = self._advice["found"]
        optimum = [tuple(found["optimum"][setting.name] for setting in self.space.settings)] if found else []
        return not self._narrows_for(self.next_trials + optimum)

    def _narrows_for(self, wanted: list[Values]) -> bool:
        if must := not all(map(self.space.can_run, wanted)):
            self.space = self.space.narrowed()
        return must

    def findings(self) -> dict[str, Any]:
        """Describe the tuning as `tuning.json` does. If every trial has diverged, the first values stand."""
        start = self.space.by_name(self.start)
        nothing = {"best": start, "optimum": start, "regret": 0, "sensitivity": dict.fromkeys(start, 0), "at_limit": {}}
        found: dict[str, Any] = self._advice["found"] or nothing
        metric, sign = self._shown
        trials = [
            {"values": self.space.by_name(values), "score": None if loss is None else sign * loss}
            for values, loss in self._trials
        ]
        return {
            "metric": metric,
            "score": None if self.has_only_diverged else sign * found["loss"],
            **{name: value for name, value in found.items() if name != "loss"},
            "start": start,
            "is_finished": not (self.next_trials or self.has_only_diverged),
            "trial_count": len(trials),
            "trial_flops": sum(map(_flops_of, self.runs.values())),
            "trials": trials,
        }


def most_trials_for(settings: int, given: int | None) -> int:
    if given is not None:
        require_int("max_trials, to halve and double each setting,", given, minimum=1 + 2 * settings)
    return given or 10 + 10 * settings


def tune_side_by_side(groups: Sequence[Sequence[Tuning]], most_trials: int) -> Generator[Any, Any, None]:
    """The tunings of one group get the same number of trials: one that is done early goes on until the others are."""
    wanted = {tuning: tuning.first_round() for group in groups for tuning in group}
    while wanted:
        finished = yield [[each.space.run_at(each.name, values) for values in wanted[each]] for each in wanted]
        for tuning, runs in zip(wanted, finished, strict=True):
            tuning.runs.update(zip(wanted[tuning], runs, strict=True))
            yield from tuning.read_losses()
        asking = list(wanted)
        while asking:
            advice = yield [tuning.advice_step() for tuning in asking]
            asking = [each for each, answer in zip(asking, advice, strict=True) if not each.take_advice(answer.path)]
        wanted = {each: room for each in wanted if (room := each.next_trials[: most_trials - len(each.runs)])}
        if not wanted:
            wanted = yield from _evening_out(groups)


def _evening_out(groups: Sequence[Sequence[Tuning]]) -> Generator[Any, Any, dict[Tuning, list[Values]]]:
    lacking: dict[Tuning, int] = {}
    for group in groups:
        alive = [tuning for tuning in group if not tuning.has_only_diverged]
        lacking |= {
            each: count for each in alive if (count := max(len(other.runs) for other in alive) - len(each.runs))
        }
    advice = (yield [tuning.advice_step(count) for tuning, count in lacking.items()]) if lacking else []
    wanted = {}
    for tuning, answer in zip(lacking, advice, strict=True):
        proposed = map(tuple, read_findings(answer.path, _ADVICE_FILE)["next"])
        if more := list(filter(tuning.space.can_run, proposed)):
            wanted[tuning] = more
    return wanted


def _flops_of(run: Finished) -> int:
    """A run that diverged has paid only for its steps until then."""
    config = config_of(run.step, "a tuning")
    last = config.steps if run.outcome == "success" else require_result(run.path).step
    return config.spent_by(last)[1] - config.spent_by(config.inherited_steps)[1]


def _advise(config: AdviceConfig) -> None:
    from steps.studies.tuning.tuner import describe_optimum, has_optimum, propose

    settings, trials = config.settings, config.trials
    advice = {
        "next": propose(settings, trials, only_check=config.only_check, at_least=config.at_least),
        "found": describe_optimum(settings, trials) if has_optimum(trials) else None,
    }
    write_findings(config.output_path, _ADVICE_FILE, advice)
