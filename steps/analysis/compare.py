"""Compare finished runs with each other, and with a unigram model."""

import json
import math
import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from executor import ExecutorStep, IdentityConfig, InputError, added_field, runtime_field, this_output_path
from infra.storage import store_for
from infra.table import columns
from infra.units import format_count, format_flops
from steps.analysis.common_text import ScoredAgain, scored_again
from steps.analysis.compare_tasks import compare_tasks_step
from steps.analysis.fairness import measure_of, unequal_budgets, unequal_tokenizers
from steps.analysis.intervals import Variance, margin_of, total_variance
from steps.analysis.like_results import like_results
from steps.config.mixture import Mixture, Portion, label_of
from steps.formats.common_scores import read_common_scores
from steps.formats.run_result import HeldOutText, RunResult, require_result
from steps.formats.summary_file import write_summary
from steps.inference.tasks.step import is_task_step
from steps.shipped import shipped_step
from steps.training.checks.leaks import refusing_leaks_of
from steps.training.given_runs import (
    Runs,
    after_searches,
    by_label,
    config_of,
    require_held_out,
)

FORMAT = 1
_UNIGRAM_SAMPLE_TOKENS = 2**24  # How many tokens of each component are counted for the unigram model.
_MOST_LEADS_IN_WORDS = 5
_MEASURES = {"loss": "loss", "bits_per_byte": "bpb"}
_UNITS = {"loss": "nats", "bits_per_byte": "bits per byte"}

Arm = dict[str, Any]


@dataclass(frozen=True)
class CompareConfig(IdentityConfig):
    runs: Mapping[str, list[Any]]
    data: Mixture
    output_path: str = runtime_field(default=this_output_path())
    scored_again: ScoredAgain = added_field(())


@after_searches
def compare_step(name: str, runs: Runs, **options: Any) -> ExecutorStep:
    """Make a step that writes the runs' held-out losses, by label, to `summary.txt` and `comparison.json`.

    A list of runs under one label is one arm, trained with several seeds. Given task steps in place of runs, it
    compares their scores. Runs whose held-out scores do not compare are first scored again, on their common text.
    """
    groups = by_label(runs, "compare_step")
    if any(are_tasks := [is_task_step(step) for group in groups.values() for step in group]):
        if not all(are_tasks):
            raise InputError("compare_step takes either runs or task steps; make one comparison for each kind")
        return compare_tasks_step(name, groups, options)
    for label, group in groups.items():
        for run in group:
            require_held_out(config_of(run, "compare_step"), label)
    data = config_of(groups[min(groups)][0], "compare_step").data
    every = [run for group in groups.values() for run in group]
    config = CompareConfig(groups, data, scored_again=scored_again(every))
    return shipped_step(name, _compare, config, options, hooks=refusing_leaks_of(every))


def _compare(config: CompareConfig) -> None:
    by_path = like_results((path for paths in config.runs.values() for path in paths), config.scored_again)
    results = {label: [by_path[path] for path in dict.fromkeys(paths)] for label, paths in sorted(config.runs.items())}
    arms = {label: _summarise_arm(each) for label, each in results.items()}
    finished = [each for each in by_path.values() if each.outcome == "success"]
    unigram, leads = _unigram_of(config, finished), _leads(arms, measure_of(finished))
    warnings = [*unequal_tokenizers(finished), *unequal_budgets(results), *_diverged_seeds(arms)]
    comparison = {"format": FORMAT, "runs": arms, "unigram": unigram, "lead": next(iter(leads), None), "leads": leads}
    comparison |= {"warnings": warnings, "headline": (verdict := _verdict(leads))}
    store_for(config.output_path).write(
        f"{config.output_path}/comparison.json", json.dumps(comparison, indent=1).encode()
    )
    alerts = [f"WARNING: {each}." for each in warnings]
    write_summary(config.output_path, [*_table(arms, unigram), "", *alerts, *verdict])


def _summarise_arm(results: list[RunResult]) -> Arm:
    """Average an arm's scores over its seeds.

    If any seed diverged, the arm has no score, since the other seeds alone would flatter it.
    """
    seeds: list[dict[str, Any]] = []
    for result in results:
        scores = {ours: result.held_out_score(key) for ours, key in _MEASURES.items()}
        seeds.append({"seed": result.seed, "outcome": result.outcome, **scores})
    outcome = next((seed["outcome"] for seed in seeds if seed["outcome"] != "success"), "success")
    by_measure = {measure: [seed[measure] for seed in seeds] for measure in _MEASURES}
    means = {measure: None if None in values else statistics.fmean(values) for measure, values in by_measure.items()}
    return {"outcome": outcome, **means, **asdict(results[0].size), "seeds": seeds}


def _standard_error(arm: Arm, measure: str) -> float:
    return statistics.stdev(seed[measure] for seed in arm["seeds"]) / math.sqrt(len(arm["seeds"]))


def _leads(arms: dict[str, Arm], needed: str) -> list[dict[str, Any]]:
    """Return the best arm's lead over each of the others, the nearest first."""
    scored = {label: arm for label, arm in arms.items() if arm["loss"] is not None}
    measure = "bits_per_byte" if all(arm["bits_per_byte"] for arm in scored.values()) else "loss"
    if not scored or (measure == "loss" and needed == "bpb"):
        return []
    best, *others = sorted(scored, key=lambda label: scored[label][measure])
    leads = []
    for other in others:
        variance, is_paired = _variance_of_lead(arms[best], arms[other], measure)
        margin = margin_of(variance, len(scored)) if variance and variance.value else None
        by = arms[other][measure] - arms[best][measure]
        leads.append({"of": best, "over": other, "measure": measure, "by": by, "margin": margin, "paired": is_paired})
    return leads


def _variance_of_lead(one: Arm, other: Arm, measure: str) -> tuple[Variance | None, bool]:
    """Runs of one seed share much of their luck, so they are paired if both arms have the same seeds."""
    if min(count := len(one["seeds"]), len(other["seeds"])) < 2:
        return None, False
    ours, theirs = ({seed["seed"]: seed[measure] for seed in arm["seeds"]} for arm in (one, other))
    if ours.keys() == theirs.keys() and len(ours) == count == len(other["seeds"]):
        return Variance(statistics.variance(theirs[seed] - ours[seed] for seed in ours) / count, count - 1), True
    terms = (Variance(_standard_error(arm, measure) ** 2, len(arm["seeds"]) - 1) for arm in (one, other))
    return total_variance(terms), False


def _table(arms: dict[str, Arm], unigram: Arm) -> list[str]:
    def score(arm: Arm, measure: str) -> str:
        if arm[measure] is None:
            return arm.get("outcome", "") if measure == "loss" else ""
        return f"{arm[measure]:.4f}" + (f" ± {_standard_error(arm, measure):.4f}" if arm.get("seeds", [])[1:] else "")

    rows: list[tuple[str, ...]] = [("run", "held-out loss", "bits/byte", "tokens", "FLOPs", "parameters", "seeds")]
    for label, arm in arms.items():
        sizes = format_count(arm["tokens"]), format_flops(arm["flops"]), format_count(arm["parameters"])
        rows.append((label, *(score(arm, measure) for measure in _MEASURES), *sizes, str(len(arm["seeds"]))))
    rows.append(("unigram model", *(score(unigram, measure) for measure in _MEASURES), "", "", "", ""))
    if any(len(arm["seeds"]) > 1 for arm in arms.values()):
        return [*columns(rows), "Means over seeds, ± their standard error."]
    return columns([row[:-1] for row in rows])


def _diverged_seeds(arms: dict[str, Arm]) -> list[str]:
    return [
        f"{label} has {seed['outcome']}, with seed {seed['seed']}"
        for label, arm in arms.items()
        for seed in arm["seeds"]
        if seed["outcome"] != "success"
    ]


def _verdict(leads: list[dict[str, Any]]) -> list[str]:
    lines: list[str] = []
    for lead in leads[:_MOST_LEADS_IN_WORDS]:
        ahead, unit = f"{lead['of']} is ahead of {lead['over']} by {lead['by']:.4f}", _UNITS[lead["measure"]]
        if lead["margin"] is None:
            lines.append(f"{ahead} {unit}" + (", with every seed alike." if lead["paired"] else "."))
            continue
        method = (
            "95% interval" + " for all pairs of arms together" * (len(leads) > 1) + ", paired by seed" * lead["paired"]
        )
        is_noise = lead["by"] <= lead["margin"]
        noise = "within noise: more seeds could reverse the order" if is_noise else "beyond seed noise"
        lines += [f"{ahead} ± {lead['margin']:.4f} {unit} ({method}).", f"That is {noise}."]
    if any(lead["margin"] is None and not lead["paired"] for lead in leads[:_MOST_LEADS_IN_WORDS]):
        lines.append("One seed at this size settles nothing: another seed could reverse the order.")
    return lines


def _unigram_of(config: CompareConfig, finished: list[RunResult]) -> Arm:
    """Score a unigram model of the first arm's data on the text that the runs were scored on, if that is declared."""
    first, validation = require_result(config.runs[min(config.runs)][0]), config.data.validation
    if config.scored_again:
        passages = read_common_scores(dict(config.scored_again)[first.folder]).passages
        caches = {name: each.tokens if isinstance(each, Portion) else each for name, each in validation.items()}
        sets = [Portion(caches[name], *span) for name, spans in passages.items() for span in spans]
        return _score_unigram(config.data, first.size.steps, sets, replace(first.held_out, sequences=None))
    held_out = (finished or [first])[0].held_out
    if held_out.sets != {name: label_of(tokens) for name, tokens in validation.items()}:
        return dict.fromkeys(_MEASURES)
    return _score_unigram(config.data, first.size.steps, [validation[name] for name in sorted(validation)], held_out)


def _score_unigram(data: Mixture, steps: int, sets: list[Any], held_out: HeldOutText) -> Arm:
    import numpy as np

    from steps.config.run_length import Windowing
    from steps.core.batches.reading import held_out_windows, scored_tokens
    from steps.formats.tokens.token_reader import TokenCache

    cut = Windowing(held_out.seq_len, held_out.overlap)
    frequencies: Any = 0
    for name, share in data.shares(steps).items():
        cache = TokenCache(data.components[name].tokens)
        counts = np.bincount(cache.read(0, _UNIGRAM_SAMPLE_TOKENS), minlength=cache.vocabulary.size) + 1
        frequencies += share * counts / counts.sum()
    surprise, nats, tokens, size = -np.log(frequencies / frequencies.sum()), 0.0, 0, 0.0
    for path in sets:
        for ids, text_bytes in scored_tokens(held_out_windows(TokenCache(path), cut, held_out.sequences), cut):
            nats, tokens, size = nats + surprise[ids].sum(), tokens + len(ids), size + text_bytes
    return {"loss": nats / tokens, "bits_per_byte": nats / math.log(2) / size if size else None}
