"""What makes a comparison between runs unequal, in words."""

from collections.abc import Iterator, Mapping, Sequence

from infra.units import format_flops
from steps.formats.run_result import RunResult

MEASURES = {"loss": "loss", "bpb": "bits_per_byte"}  # By the name that a run's metrics give them.
_EQUAL_BUDGETS = 1.02  # Whole steps do not use a budget up exactly.


def scored_alike(results: Sequence[RunResult]) -> bool:
    return all(result.held_out == results[0].held_out for result in results)


def share_tokenizer(results: Sequence[RunResult]) -> bool:
    return len({result.tokenizer_digest for result in results}) <= 1


def measure_of(results: Sequence[RunResult]) -> str:
    """Return "loss" if the runs' scores of one text are over the same tokens, and otherwise "bpb"."""
    return "loss" if share_tokenizer(results) and scored_alike(results) else "bpb"


def unequal_budgets(runs: Mapping[str, Sequence[RunResult]]) -> Iterator[str]:
    return unequal_flops({label: [result.size.flops for result in group] for label, group in runs.items()})


def unequal_flops(flops: Mapping[str, Sequence[float]]) -> Iterator[str]:
    spent = sorted((each, label) for label, group in flops.items() for each in group)
    if spent and spent[-1][0] > spent[0][0] * _EQUAL_BUDGETS:
        least, most = (f"{format_flops(each)} for {label}" for each, label in (spent[0], spent[-1]))
        yield f"the runs were trained with unequal FLOPs, from {least} to {most}"


def unequal_tokenizers(results: Sequence[RunResult]) -> Iterator[str]:
    if measure_of(results) == "bpb":
        yield "the runs have different tokenizers or begin tokens, so they are compared in bits per byte"


def left_out_for_diverging(results: Sequence[RunResult]) -> Iterator[str]:
    for result in results:
        if result.outcome != "success":
            yield f"{result.folder.rpartition('/')[2]} has {result.outcome}, so it is left out"
