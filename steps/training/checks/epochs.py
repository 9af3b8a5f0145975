"""Hold a run to its mixture's `max_epochs`."""

from infra import InputError
from infra.units import format_count
from steps.config.mixture import Portion, Tokens, folder_of
from steps.config.resolved_run import RunData
from steps.config.run_length import Windowing
from steps.formats.tokens.cache_description import read_description
from steps.formats.tokens.run_conversations import counts_of

_SLACK = 1.012  # Weights are rounded, and whole steps of a tuned batch size may read 1% more.


def tokens_in_epoch(tokens: Tokens, windowing: Windowing) -> float | None:
    """Return the tokens that a run counts as read after one pass, padding included, or None without a cache."""
    if not (description := read_description(folder_of(tokens))):
        return None
    if description.too_long:
        return counts_of(tokens, description, windowing.seq_len).sequences * windowing.stride
    return description.tokens * (tokens.end - tokens.start if isinstance(tokens, Portion) else 1)


def check_epochs(data: RunData) -> None:
    if problem := why_too_many_epochs(data):
        raise InputError(problem)


def why_too_many_epochs(data: RunData) -> str | None:
    read = data.length.read_by(data.length.steps, data.mixture)
    for name, most in data.mixture.max_epochs.items():
        size = tokens_in_epoch(data.mixture.components[name].tokens, data.length.windowing)
        if size and read[name] > most * size * _SLACK + 1:
            remedy = f"for a mixture_step, pass tokens={sum(read.values())}, which trains no proxy again"
            if before := dict(data.length.inherited.read).get(name):
                remedy = f"its parent read it {before / size:.3g} times, so give any mixture_step the branch's config"
            return (
                f"{name} may be read {most:g} times, and this run of {format_count(sum(read.values()))} tokens would "
                f"read it {read[name] / size:.3g} times; raise max_epochs or lower its weight; {remedy}"
            )
    return None
