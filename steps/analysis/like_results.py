"""Read the results of several runs, with held-out scores that are all of the same text."""

import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any

from executor import ExecutorStep, Finished, InputError
from steps.analysis.common_text import Evaluation, ScoredAgain, agree, scoring_steps
from steps.analysis.fairness import scored_alike, share_tokenizer
from steps.formats.common_scores import CommonScores, read_common_scores
from steps.formats.run_result import HeldOutText, RunResult, require_result
from steps.training.checks.leaks import require_no_leak

# Chat templates frame a reply differently, so the sizes of one text may differ by this share or this many bytes.
_SHARE_OF_BYTES = 0.01
_FEW_BYTES = 64


def like_results(runs: Iterable[str], scored_again: ScoredAgain) -> dict[str, RunResult]:
    """Return each run's result by its folder, with the scores of any scoring step in place of its own."""
    results = {folder: require_result(folder) for folder in runs}
    finished = [result for result in results.values() if result.outcome == "success"]
    if scored_again:
        folders = dict(scored_again)
        return results | _with_common_scores(finished, [read_common_scores(folders[each.folder]) for each in finished])
    if other := next((each for each in finished if not _scored_alike([finished[0], each])), None):
        raise InputError(
            f"runs are compared on the same held-out text, and {_name(finished[0])} and {_name(other)} have "
            "stored scores of different text, since drift was accepted; to score the older one again with no training, "
            "change its eval.steps_per_eval and pass --force-drifted"
        )
    return results


def await_like_results(runs: Sequence[Finished]) -> Generator[Any, Any, dict[ExecutorStep, RunResult]]:
    """Score finished runs again if they need it. This is a part of a search's function, for `yield from`."""
    for run in runs:
        require_no_leak(run.step)
    results = {run.step: require_result(run.path) for run in runs}
    evaluations = [Evaluation.in_training(step) for step in results]
    if agree(evaluations) and _scored_alike([each for each in results.values() if each.outcome == "success"]):
        return results
    return (yield from await_common_scores(evaluations, results))


def await_common_scores(
    evaluations: Sequence[Evaluation], results: Mapping[ExecutorStep, RunResult]
) -> Generator[Any, Any, dict[ExecutorStep, RunResult]]:
    pairs = zip(evaluations, scoring_steps(evaluations), strict=True)
    wanted = {each.run: step for each, step in pairs if results[each.run].outcome == "success"}
    done = (yield list(wanted.values())) if wanted else []
    found = _with_common_scores([results[run] for run in wanted], [read_common_scores(each.path) for each in done])
    return {run: found.get(result.folder, result) for run, result in results.items()}


def _scored_alike(results: Sequence[RunResult]) -> bool:
    return scored_alike(results) and share_tokenizer(results)


def _with_common_scores(results: Sequence[RunResult], scores: Sequence[CommonScores]) -> dict[str, RunResult]:
    found = {}
    for result, common in zip(results, scores, strict=True):
        for name, size in common.bytes.items():
            first = scores[0].bytes[name]
            slack = _FEW_BYTES + scores[0].bytes_at_ends[name] + common.bytes_at_ends[name]
            if not math.isclose(size, first, rel_tol=_SHARE_OF_BYTES, abs_tol=slack):
                raise InputError(
                    f"runs are compared on the same held-out text, and of {name!r} {_name(results[0])} scores "
                    f"{first:,.0f} bytes but {_name(result)} {size:,.0f}; hold out conversations that fit into every "
                    "run's max_seq_len, or compare the runs with task_step"
                )
        only_average = result.judged_by == "eval_ema"
        metrics = {name: value for name, value in common.metrics.items() if not only_average or "eval_ema/" in name}
        # The text is the same for all, so these are equal wherever a token stands for the same amount of it.
        held_out = HeldOutText({name: f"{count} tokens" for name, count in common.tokens.items()}, None, 0, 0)
        found[result.folder] = result.with_scores(metrics, held_out)
    return found


def _name(result: RunResult) -> str:
    return result.folder.rpartition("/")[2]
