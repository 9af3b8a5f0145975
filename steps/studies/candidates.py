"""Read the scores by which a search ranks runs, task steps, evaluations or a user's own scoring steps."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from executor import ExecutorStep, Finished, InputError, InputName
from executor.identity.comparison import same_identity
from executor.records.returned import read_value
from executor.records.state import read_state
from executor.step import substitute
from infra.errors import require_choice, suggest
from steps.analysis.common_text import Evaluation, agree, scoring_steps
from steps.analysis.fairness import measure_of
from steps.analysis.like_results import await_common_scores, await_like_results
from steps.config.run_length import TrainingSize
from steps.formats.run_result import HeldOutText, RunResult, means_over_sets, require_result
from steps.formats.task_scores import higher_is_better, read_task_scores
from steps.inference.evaluate import EvaluateConfig, read_evaluation
from steps.inference.tasks.scoring import METRICS
from steps.inference.tasks.step import HarnessTask, final_run_of, is_task_step
from steps.training.checks.leaks import require_no_leak
from steps.training.given_runs import config_of, require_held_out
from steps.training.model_source import model_source

Metric = str | Callable[[Mapping[str, Any]], float]
Figures = dict[ExecutorStep, Mapping[str, Any]]  # The figures of each candidate that did not diverge.
_RETURNED = "value"  # The name of the figure of a step that returns a single number.
_PER_TOKEN = ("/loss", "/macro_loss")
_OF_TRAINING = ("train/", "moe/", "block/", "grad/", "optim/", "data/", "throughput/")
_ONE_TEXT = HeldOutText({}, None, 0, 0)


class Reading(NamedTuple):
    metric: str  # The name of what was read.
    higher_is_better: bool | None
    scores: dict[ExecutorStep, float]  # A candidate that diverged has none.
    needs_direction: bool = False  # Whether it would be a guess to minimise a metric of unknown direction.

    def sign(self, maximize: bool) -> int:
        """Return the factor that turns a score into one of which lower is better."""
        if self.needs_direction and self.scores and self.higher_is_better is None and not maximize:
            raise InputError(
                f"it is not known whether a higher {self.metric} is better; pass maximize=True if so, and otherwise "
                f"metric=lambda figures: figures[{self.metric!r}]"
            )
        if maximize and self.higher_is_better is False:
            raise InputError(f"the highest {self.metric} is the worst; drop maximize=True")
        return -1 if maximize or self.higher_is_better else 1


def kind_of(step: ExecutorStep) -> str:
    if model_source(step).kind == "run":
        return "runs"
    if isinstance(step.config, EvaluateConfig):
        return "evaluations"
    return "task steps" if is_task_step(step) else "own steps"


def stands_for(step: ExecutorStep) -> ExecutorStep:
    """Return the run that a scoring step scores, or the step itself if that is not the end of a single run."""
    if (kind := kind_of(step)) in ("runs", "task steps"):
        return (final_run_of(step) if kind == "task steps" else None) or step
    if kind == "evaluations":
        return step.config.run
    inputs: list[Any] = []
    substitute(step.config, lambda marker: inputs.append(marker.step if isinstance(marker, InputName) else marker))
    runs = {each for each in inputs if isinstance(each, ExecutorStep) and _is_run(each)}
    return runs.pop() if len(runs) == 1 else step


def evaluation_of(step: ExecutorStep) -> Evaluation:
    if isinstance(config := step.config, EvaluateConfig):
        return Evaluation(config.run, config.sets, config.max_sequences)
    return Evaluation.in_training(step)


def check_metric(steps: Sequence[ExecutorStep], metric: Metric, maximize: bool) -> None:
    """Refuse what can be refused before anything is trained. The steps are all of one kind."""
    if not isinstance(metric, str) and not callable(metric):
        raise InputError(f"metric is a name or a function of a run's figures, not {metric!r:.80}")
    if not isinstance(metric, str) or (kind := kind_of(steps[0])) == "own steps":
        return
    Reading(metric, higher_is_better(metric), {}).sign(maximize)
    for step in steps:
        if kind == "runs" and metric.startswith("eval"):
            require_held_out(config_of(step, "a search"), step.name, metric)
        # Only the harness knows the metrics of its tasks.
        if kind == "task steps" and not isinstance(step.config.tasks.get(metric.partition("/")[0]), HarnessTask):
            require_choice("metric", metric, list(_metrics_of_tasks(step.config.tasks)))
    if kind in ("runs", "evaluations"):
        _require_one_meaning(steps, metric)
        Reading(metric, higher_is_better(metric), dict.fromkeys(steps, 0.0), bool(_figure_of(steps[0], metric))).sign(
            maximize
        )
    is_held_out = kind in ("runs", "evaluations") and metric.startswith("eval")
    if is_held_out and not agree(evaluations := [evaluation_of(step) for step in steps]):
        scoring_steps(evaluations)


def _figure_of(step: ExecutorStep, metric: Metric) -> str | None:
    """Return the name of the objective's figure that a metric stands for, if it is one."""
    run = stands_for(step)
    if (
        not isinstance(metric, str)
        or not config_of(run, "a search").objective
        or not metric.startswith(("train/", "eval"))
    ):
        return None
    figure = metric.rpartition("/")[2]
    return None if metric.startswith("eval") and figure.removeprefix("macro_") in ("loss", "bpb") else figure


def _require_one_meaning(steps: Sequence[ExecutorStep], metric: Metric) -> None:
    """The steps are runs, or evaluations of runs."""
    if figure := next(filter(None, (_figure_of(step, metric) for step in steps)), None):
        if str(metric).startswith("eval") and not agree([evaluation_of(step) for step in steps]):
            raise InputError(
                f"{metric} compares only on the same held-out sequences; give the runs one validation and one "
                "eval_batch_size, or rank evaluate_steps of them"
            )
        objectives = (config_of(stands_for(step), "a search").objective for step in steps)
        first, *others = (objective and objective.basis_of(figure) for objective in objectives)
        if not all(same_identity(first, other) for other in others):
            raise InputError(
                f"{metric} means something else under each of these runs' objectives; rank them by a task_step"
            )


def _metrics_of_tasks(tasks: Mapping[str, Any]) -> Iterator[str]:
    for label, task in tasks.items():
        further = [] if isinstance(task, HarnessTask) else task.answers.metrics
        yield from (f"{label}/{name}" for name in dict.fromkeys([*METRICS, *further]))


def require_logged(run: ExecutorStep, metric: Metric) -> None:
    """Refuse a name that a run of Stepstone's own will not have among its figures."""
    if not isinstance(metric, str) or metric in TrainingSize.__annotations__ or metric.startswith(_OF_TRAINING):
        return
    sets = ["", "macro_", *(f"{name}/" for name in config_of(run, "a search").data.validation)]
    objective, kinds = config_of(run, "a search").objective, ["loss", "bpb"]
    if objective:
        kinds += ["objective", *(objective.logs or [metric.rpartition("/")[2]])]
    names = [f"{prefix}/{each}{kind}" for prefix in ("eval", "eval_ema") for each in sets for kind in kinds]
    if metric not in names:
        raise InputError(f"a run has no metric {metric!r}; {suggest(metric, names)}")


def await_reading(candidates: Sequence[Finished], metric: Metric) -> Generator[Any, Any, Reading]:
    """Read each candidate's `metric`, after any scoring that it takes. This is a part of a search's function."""
    finished = [each for each in candidates if each.outcome == "success"]
    kind, direction, lacking = kind_of(candidates[0].step), None, ""
    if kind == "task steps":
        figures, direction = _of_tasks(finished, metric)
    elif kind == "own steps":
        figures = {each.step: _of_own_step(each) for each in finished}
        if metric == "eval/loss" and all(each.keys() == {_RETURNED} for each in figures.values()):
            metric = _RETURNED
    else:
        results, lacking = yield from (_of_runs if kind == "runs" else _of_evaluations)(candidates, metric)
        results = {each.step: results[each.step] for each in finished}
        figures = {step: _figures_of(result) for step, result in results.items()}
        if not lacking and (callable(metric) or metric.startswith("eval")) and measure_of([*results.values()]) == "bpb":
            lacking = "losses per token do not compare between tokenizers, so use eval/bpb"
            figures = {step: _without(each, lambda name: name.endswith(_PER_TOKEN)) for step, each in figures.items()}
            if isinstance(metric, str) and metric.endswith(_PER_TOKEN):
                metric = f"{metric.removesuffix('loss')}bpb"
        elif lacking:
            figures = {step: _without(each, lambda name: name.startswith("eval")) for step, each in figures.items()}
    scores = {step: _score(step, each, metric, lacking) for step, each in figures.items()}
    name = metric if isinstance(metric, str) else getattr(metric, "__name__", "score").replace("<lambda>", "score")
    if direction is None and isinstance(metric, str):
        direction = higher_is_better(metric)
    finite = {step: score for step, score in scores.items() if math.isfinite(score)}
    is_of_objective = kind in ("runs", "evaluations") and bool(_figure_of(candidates[0].step, metric))
    return Reading(name, direction, finite, is_of_objective or (kind == "task steps" and isinstance(metric, str)))


def _is_run(step: ExecutorStep) -> bool:
    source = model_source(step)
    return source.kind in ("run", "search") and source.run is not None


def _of_runs(runs: Sequence[Finished], metric: Metric) -> Generator[Any, Any, tuple[dict[Any, RunResult], str]]:
    """Return the results, and the reason why their held-out scores must not be used, if there is one."""
    lacking = ""
    if callable(metric):  # It may need no held-out score.
        try:
            scoring_steps([evaluation_of(run.step) for run in runs])
        except InputError as error:
            lacking = str(error)
    elif metric == "train/loss":
        first, *others = (config_of(run.step, "best_step").data for run in runs)
        if not all(same_identity(first, other) for other in others):
            raise InputError("train/loss does not compare between runs that train on different data; use eval/loss")
    _require_one_meaning([run.step for run in runs], metric)
    if lacking or (isinstance(metric, str) and not metric.startswith("eval")):
        return {run.step: require_result(run.path) for run in runs}, lacking
    return (yield from await_like_results(runs)), ""


def _of_evaluations(steps: Sequence[Finished], _: Metric) -> Generator[Any, Any, tuple[dict[Any, RunResult], str]]:
    evaluations = [evaluation_of(each.step) for each in steps]
    for each in evaluations:
        require_no_leak(each.run, each.sets)
    runs = yield [each.run for each in evaluations]
    results = {each.run: require_result(run.path) for each, run in zip(evaluations, runs, strict=True)}
    if agree(evaluations):
        pairs = zip(evaluations, steps, strict=True)
        found = [results[each.run].with_scores(read_evaluation(step.path), _ONE_TEXT) for each, step in pairs]
    else:
        results = yield from await_common_scores(evaluations, results)
        found = [results[each.run] for each in evaluations]
    return {step.step: result for step, result in zip(steps, found, strict=True)}, ""


def _figures_of(result: RunResult) -> dict[str, Any]:
    """A run that evaluates only its average is ranked by that, as it is in a comparison."""
    prefix = f"{result.judged_by}/"
    judged = {
        f"eval/{name.removeprefix(prefix)}": value for name, value in result.metrics.items() if name.startswith(prefix)
    }
    figures = {**judged, **result.metrics}
    return means_over_sets(figures, "eval") | figures | vars(result.size)


def _without(figures: Mapping[str, Any], is_unlike: Callable[[str], bool]) -> dict[str, Any]:
    return {name: value for name, value in figures.items() if not is_unlike(name)}


def _of_tasks(steps: Sequence[Finished], metric: Metric) -> tuple[Figures, bool | None]:
    by_step = {each.step: read_task_scores(each.path) for each in steps}
    figures: Figures = {
        step: {f"{name}/{key}": value for name, task in tasks.items() for key, value in task.metrics.items()}
        for step, tasks in by_step.items()
    }
    names = {name for tasks in by_step.values() for name in tasks}
    chosen, _, key = metric.rpartition("/") if isinstance(metric, str) else ("", "", "")
    for name in sorted(names & {chosen} if chosen else names):
        if len({tasks[name].digest for tasks in by_step.values() if name in tasks}) > 1:
            raise InputError(
                f"scores compare only on the same items and examples, and those of {name} differ between the steps; "
                "give them the same task"
            )
    directions = [tasks[chosen].direction_of(key) for tasks in by_step.values() if chosen in tasks]
    return figures, next((each for each in directions if each is not None), None)


def _of_own_step(step: Finished) -> Mapping[str, Any]:
    state = read_state(step.path)
    value = read_value(step.path, state.result) if state and state.result else None
    if not isinstance(value, int | float | dict):
        raise InputError(
            f"a scoring step returns a number or a dict of numbers, and {step.step.name} returned {value!r:.60}; "
            "make its function return the score"
        )
    return value if isinstance(value, dict) else {_RETURNED: value}


def _score(step: ExecutorStep, figures: Mapping[str, Any], metric: Metric, lacking: str) -> float:
    try:
        score = figures[metric] if isinstance(metric, str) else metric(figures)
    except KeyError as error:
        name = str(error.args[0]) if error.args else ""
        advice = lacking if lacking and name.startswith(("eval", "train/loss")) else suggest(name, figures)
        raise InputError(f"{step.name} has no metric {name!r}; {advice}") from None
    if isinstance(score, bool) or not hasattr(score, "__float__"):
        raise InputError(f"a score is a number, and that of {step.name} is {score!r:.60}; use another metric")
    return float(score)
