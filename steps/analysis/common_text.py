"""Score runs again on the held-out text that they have in common, where their own evaluations do not compare."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from executor import (
    ExecutorStep,
    IdentityConfig,
    InputError,
    current_attempt,
    runtime_field,
    this_output_path,
    unwrap_versioned_value,
)
from executor.step import LocalInput
from steps.config.mixture import Portion
from steps.formats.common_scores import CommonScores, write_common_scores
from steps.formats.run_result import require_result
from steps.inference.evaluate import Scoring, score_run
from steps.shipped import shipped_step
from steps.training.checks.text_origins import as_portion, origin_of
from steps.training.given_runs import config_of

_FEWEST_TOKENS = 2**18  # So much of each set is scored at least, so that the ends of the passages hardly count.

ScoredAgain = tuple[tuple[Any, Any], ...]  # Each run, with the step that scores it on the common text.


class Evaluation(NamedTuple):
    """The text on which a run is declared to be scored."""

    run: ExecutorStep
    sets: Mapping[str, Any]
    sequences: int | None  # The most that are taken from each set.

    @classmethod
    def in_training(cls, run: ExecutorStep) -> "Evaluation":
        config = config_of(run, "a comparison")
        config.eval.check_config()
        return cls(run, config.data.validation, config.eval_sequences)

    @property
    def seq_len(self) -> int:
        return config_of(self.run, "a comparison").model.max_seq_len

    @property
    def key(self) -> Hashable:
        """A value that is equal for evaluations which score the same tokens in the same sequences."""
        sets = frozenset((name, _key_of(tokens)) for name, tokens in self.sets.items())
        return sets, self.sequences, self.seq_len, config_of(self.run, "a comparison").overlap


@dataclass(frozen=True)
class CommonTextConfig(IdentityConfig):
    run: Any
    sets: Mapping[str, Portion]
    peers: Mapping[str, list[Portion]]  # For each set, its tokens under each of the runs' tokenizers.
    most_tokens: int | None
    longest_sequence: int
    scoring: Scoring = runtime_field()
    output_path: str = runtime_field(default=this_output_path())

    def reads_checkpoints_of(self) -> list[str]:
        return [self.run]


def scored_again(runs: Iterable[ExecutorStep]) -> ScoredAgain:
    """Return the steps that score `runs` on one text, or none if their own evaluations agree."""
    evaluations = [Evaluation.in_training(run) for run in sorted(dict.fromkeys(runs), key=lambda run: run.name)]
    if agree(evaluations):
        return ()
    return tuple(zip((each.run for each in evaluations), scoring_steps(evaluations), strict=True))


def agree(evaluations: Iterable[Evaluation]) -> bool:
    return len({each.key for each in evaluations}) <= 1


def scoring_steps(evaluations: Sequence[Evaluation]) -> list[ExecutorStep]:
    """Make a step for each run, which scores its final weights on the text that all of them hold out."""
    names = sorted(set.intersection(*(set(each.sets) for each in evaluations)))
    common = {name: parts for name in names if (parts := _common([each.sets[name] for each in evaluations]))}
    if not common:
        first = evaluations[0]
        other = next((each for each in evaluations if each.key != first.key), first)
        raise InputError(
            f"runs are compared on the same held-out text, and {first.run.name}, {other.run.name} and any others have "
            "none in common; give each a validation set of one name, tokenized from one source with no max_tokens"
        )
    peers = {name: _distinct(parts) for name, parts in common.items()}
    sizes = [(each.sequences or 0) * each.seq_len for each in evaluations]
    most_tokens = max(*sizes, _FEWEST_TOKENS) if all(sizes) else None
    longest = max(each.seq_len for each in evaluations)
    steps = []
    for number, (run, *_) in enumerate(evaluations):
        scoring = Scoring.of_run(config_of(run, "a comparison"), None, False)
        sets = {name: _own(parts[number], peers[name]) for name, parts in common.items()}
        config = CommonTextConfig(run, sets, peers, most_tokens, longest, scoring)
        options = {"env_vars": run.env_vars, "resources": scoring.resources}
        steps.append(shipped_step(f"common-text/{run.name}", _score, config, options, uses_core=True))
    return steps


def _key_of(tokens: Any) -> Hashable:
    """A run's result names a local cache by its folder, so copies in two folders count as different."""
    portion = as_portion(tokens)
    folder = portion.tokens.path if isinstance(portion.tokens, LocalInput) else None
    return origin_of(tokens).cache, folder, isinstance(tokens, Portion), portion.start, portion.end


def _common(sets: list[Any]) -> list[Portion] | None:
    """Narrow each run's portion to the fractions that all hold out. Return None if they share no text."""
    portions = [as_portion(unwrap_versioned_value(each)) for each in sets]
    origins = [origin_of(each) for each in portions]
    start, end = float(max(each.start for each in portions)), float(min(each.end for each in portions))
    if start >= end or len({origin.text for origin in origins}) > 1:
        return None
    # Only replies are counted in bytes, so a part of the conversations cannot be found under another tokenizer.
    if origins[0].is_chat and (start, end) != (0, 1) and len({origin.cache for origin in origins}) > 1:
        return None
    return [replace(each, start=start, end=end) for each in portions]


def _distinct(portions: list[Portion]) -> list[Portion]:
    """The order of the runs must not move a path."""
    by_cache = {repr(origin_of(each).cache): each for each in portions}
    return [by_cache[key] for key in sorted(by_cache)]


def _own(portion: Portion, peers: list[Portion]) -> Portion:
    return next(peer for peer in peers if origin_of(peer).cache == origin_of(portion).cache)


def _score(config: CommonTextConfig) -> None:
    from steps.analysis.passages import bytes_at_ends, common_passages

    current_attempt().doing("finding the common text")
    passages = {
        name: common_passages(own, config.peers[name], config.most_tokens, config.longest_sequence)
        for name, own in config.sets.items()
    }
    spans = {name: [[each.start, each.end] for each in parts] for name, parts in passages.items()}
    if (outcome := require_result(config.run).outcome) != "success":
        current_attempt().outcome = outcome
        write_common_scores(config.output_path, CommonScores(spans, {}, {}, {}, {}))
        return
    metrics, sizes = score_run(config.run, passages, None, config.scoring)
    import jax

    if jax.process_index() == 0:
        tokens = {name: count for name, (count, _) in sizes.items()}
        text_bytes = {name: size for name, (_, size) in sizes.items()}
        at_ends = {name: bytes_at_ends(parts) for name, parts in passages.items()}
        write_common_scores(config.output_path, CommonScores(spans, tokens, text_bytes, at_ends, metrics))
