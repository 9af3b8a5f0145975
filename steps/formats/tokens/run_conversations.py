"""Find the conversations among a run's data, and check that they fit into its sequences."""

from collections.abc import Collection, Iterable

from infra import InputError
from steps.config.mixture import Mixture, Tokens, folder_of
from steps.config.objectives import why_data_does_not_suit
from steps.config.resolved_run import ResolvedRun
from steps.formats.tokens.cache_description import CacheDescription, read_description
from steps.formats.tokens.conversation_counts import MOST_SHORTENED_SHARE, ConversationCounts, count_conversations


def trained_tokens(data: Mixture) -> dict[str, Tokens]:
    """Return the tokens of each component that has a weight at some step."""
    stages = data.stages().values()
    return {name: each.tokens for name, each in data.components.items() if any(weights[name] for weights in stages)}


def trains_on_conversations(data: Mixture) -> bool:
    """Only the caches that exist already are looked at."""
    descriptions = (read_description(folder_of(tokens)) for tokens in trained_tokens(data).values())
    return any(description and description.too_long for description in descriptions)


def check_kinds(run: ResolvedRun) -> None:
    """Check that each cache that exists holds what the run's objective reads."""
    for name, tokens in trained_tokens(run.data.mixture).items():
        description = read_description(folder_of(tokens))
        if description and (problem := why_data_does_not_suit(name, description.holds, run.update.objective)):
            raise InputError(problem)


def check_lengths(run: ResolvedRun) -> list[str]:
    """Check all of a run's data, as `check_lengths_of` does."""
    held_out = [(f"the held-out set {name}", tokens) for name, tokens in run.scoring.sets.items()]
    named = [*trained_tokens(run.data.mixture).items(), *held_out]
    return check_lengths_of(named, run.update.model.max_seq_len, run.may_cut)


def check_lengths_of(named: Iterable[tuple[str, Tokens]], seq_len: int, may_cut: Collection[str]) -> list[str]:
    """Refuse to cut or drop many conversations unasked. Return a warning for each cache that loses any."""
    warnings = []
    for name, tokens in named:
        if (description := read_description(folder_of(tokens))) and description.too_long:
            counts = counts_of(tokens, description, seq_len)
            if problem := why_too_long(name, tokens, description, seq_len, may_cut):
                raise InputError(problem)
            warnings.append(counts.describe_shortened(name, seq_len))
    return list(filter(None, warnings))


def why_too_long(
    name: str, tokens: Tokens, description: CacheDescription, seq_len: int, may_cut: Collection[str]
) -> str | None:
    counts = counts_of(tokens, description, seq_len)
    is_stated = description.too_long == "drop" or folder_of(tokens) in may_cut
    if is_stated or counts.cut + counts.dropped <= MOST_SHORTENED_SHARE * counts.conversations:
        return None
    kind = {"pairs": "Preferences", "samples": "Samples"}.get(description.holds or "", "Chat")
    return (
        f"{counts.describe_shortened(name, seq_len)}, and a step loses at most "
        f'{MOST_SHORTENED_SHARE:.0%} unasked; raise max_seq_len, or state {kind}(too_long="cut") or too_long="drop" '
        "(for a cache that is given by its path, list that path in the step's may_cut=)"
    )


def counts_of(tokens: Tokens, description: CacheDescription, seq_len: int) -> ConversationCounts:
    """The counts are remembered, since the runs of a sweep share their data."""
    key = tokens, seq_len, description.too_long, tuple(stretch.marks for stretch in description.stretches)
    if key not in _remembered:
        _remembered[key] = count_conversations(tokens, description, seq_len)
    return _remembered[key]


_remembered: dict[object, ConversationCounts] = {}
