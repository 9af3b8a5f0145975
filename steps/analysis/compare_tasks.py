"""Compare the scores of task steps, item by item."""

import json
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from executor import ExecutorStep, IdentityConfig, InputError, runtime_field, this_output_path
from infra.storage import store_for
from infra.table import columns
from steps.analysis.fairness import share_tokenizer, unequal_flops
from steps.analysis.intervals import Variance, margin_of, total_variance
from steps.formats.run_result import require_result
from steps.formats.summary_file import write_summary
from steps.formats.task_scores import TaskScores, read_task_scores, standard_error
from steps.inference.tasks.step import HarnessTask
from steps.shipped import shipped_step
from steps.training.given_runs import config_of

FORMAT = 1

Arms = dict[str, list[TaskScores]]  # One task's scores by label, with an entry for each seed.


class Stage(NamedTuple):
    name: str
    flops: int


@dataclass(frozen=True)
class CompareTasksConfig(IdentityConfig):
    scores: Mapping[str, list[Any]]
    runs: list[Any]  # Those of the models that are runs.
    flops: Mapping[str, list[int]] = runtime_field()  # What those had spent on the weights that were scored.
    output_path: str = runtime_field(default=this_output_path())


def compare_tasks_step(name: str, groups: dict[str, list[ExecutorStep]], options: dict[str, Any]) -> ExecutorStep:
    first, *others = (step for group in groups.values() for step in group)
    for other in others:
        if other.config.tasks.keys() != first.config.tasks.keys():
            raise InputError(f"{first.name} and {other.name} score different tasks; give them the same ones")
    runs, stages = [], {label: list[list[Stage]]() for label in groups}
    for label, group in groups.items():
        for config in (step.config for step in group if step.config.scoring.model.is_of_step):
            runs.append(config.model)
            stages[label].append(_stages_of(config.model, config.at))
    # Pre-training that all models share would hide how unequal their fine-tuning is, so it is left out.
    earlier = [set(each[1:]) for group in stages.values() for each in group]
    shared = set.intersection(*earlier) if earlier else set()
    flops = {
        label: [each[0].flops + sum(stage.flops for stage in each[1:] if stage not in shared) for each in group]
        for label, group in stages.items()
    }
    # Version 1 took a higher value of a harness's metric for the better one, unless it knew the metric's name.
    version = 2 if any(isinstance(task, HarnessTask) for task in first.config.tasks.values()) else 1
    return shipped_step(name, _compare, CompareTasksConfig(groups, runs, flops), options, version=version)


def _stages_of(run: Any, at: int | None) -> list[Stage]:
    """Return the run, and then the earlier runs whose weights it carries on without counting their FLOPs."""
    config = config_of(run, "compare_step")
    stages = [Stage(run.name, config.spent_by(at or config.steps)[1])]
    while branch := config.branch:
        config = config_of(branch.parent_step, "compare_step")
        if branch.weights_only:
            stages.append(Stage(branch.parent_step.name, config.spent_by(branch.step)[1]))
    return stages


def _compare(config: CompareTasksConfig) -> None:
    found = {
        label: [read_task_scores(path, with_items=True) for path in dict.fromkeys(paths)]
        for label, paths in sorted(config.scores.items())
    }
    scored = {label: seeds for label, seeds in found.items() if all(seeds)}
    warnings = [f"{label} has diverged, so it has no scores" for label in found if label not in scored]
    warnings += unequal_flops({label: config.flops[label] for label in scored})
    if not share_tokenizer(list(map(require_result, config.runs))):
        warnings.append("the runs have different tokenizers, so a lead may come from those")
    tasks = {}
    for task in next(iter(scored.values()), [{}])[0]:
        arms = {label: [seed[task] for seed in seeds if task in seed] for label, seeds in scored.items()}
        if all(arms.values()) and len({seed.digest for seeds in arms.values() for seed in seeds}) == 1:
            tasks[task] = {metric: _compare_metric(arms, metric) for metric in next(iter(arms.values()))[0].metrics}
        else:
            warnings.append(f"the items or examples of {task} differ between the steps, so it is left out")
    summary = [*_table(tasks, list(scored)), "", *(f"WARNING: {warning}." for warning in warnings), *_legend(scored)]
    comparison = {"format": FORMAT, "tasks": tasks, "warnings": warnings}
    text = json.dumps(comparison, indent=1)
    store_for(config.output_path).write(f"{config.output_path}/comparison.json", f"{text}\n".encode())
    write_summary(config.output_path, summary)


def _compare_metric(arms: Arms, metric: str) -> dict[str, Any]:
    means = {label: statistics.fmean(seed.metrics[metric] for seed in seeds) for label, seeds in arms.items()}
    directions = {seed.direction_of(metric) for seeds in arms.values() for seed in seeds} - {None}
    if len(means) < 2 or len(directions) != 1:
        return {"means": means, "lead": None}
    best, second = sorted(means, key=means.__getitem__, reverse=True in directions)[:2]
    margin = _paired_margin(arms[best], arms[second], metric, len(arms))
    lead = {"of": best, "over": second, "by": abs(means[best] - means[second]), "margin": margin}
    return {"means": means, "lead": lead}


def _paired_margin(one: list[TaskScores], other: list[TaskScores], metric: str, arms: int) -> float | None:
    """Combine the spread of the difference over items with each arm's spread over seeds."""
    by_item, variances = [], []
    for seeds in (one, other):
        if None in (values := [seed.by_item(metric) for seed in seeds]):
            return None
        by_item.append([statistics.fmean(item) for item in zip(*filter(None, values), strict=True)])
        if error := standard_error([seed.metrics[metric] for seed in seeds]):
            variances.append(Variance(error**2, len(seeds) - 1))
    differences = [first - second for first, second in zip(*by_item, strict=True)]
    if (error := standard_error(differences)) is None:
        return None
    return margin_of(total_variance([*variances, Variance(error**2, len(differences) - 1)]), arms)


def _table(tasks: dict[str, dict[str, Any]], labels: list[str]) -> list[str]:
    rows = [("task", "metric", *labels, "lead")]
    for task, metrics in tasks.items():
        for metric, found in metrics.items():
            rows.append((task, metric, *(f"{found['means'][label]:.4f}" for label in labels), _lead(found["lead"])))
    return columns(rows)


def _lead(lead: dict[str, Any] | None) -> str:
    if lead is None or not lead["by"]:
        return "level" if lead else ""
    ahead = f"{lead['of']} by {lead['by']:.4f}"
    if lead["margin"] is None:
        return ahead
    return f"{ahead} ± {lead['margin']:.4f}, {'within' if lead['by'] <= lead['margin'] else 'beyond'} noise"


def _legend(scored: Mapping[str, list[Any]]) -> Iterator[str]:
    yield "A lead is that of the best over the next, with a 95% interval that is paired over items."
    if len(scored) > 2:
        yield "All pairs of arms share the 5% risk."
    if any(len(seeds) == 1 for seeds in scored.values()):
        yield "It leaves out the seed noise of any arm with one seed."
