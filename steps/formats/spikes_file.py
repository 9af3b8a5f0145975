"""Read, write and describe `spikes.json`, in which a run notes the steps at which something went wrong."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from infra import InputError
from infra.errors import require_format
from infra.storage import store_for

FORMAT = 1
SPIKES_FILE = "spikes.json"
_MOST_DESCRIBED = 10
_MOST_AVOIDED = 30

# "untrained" is a divergence that no single batch has caused.
Kind = Literal["jump", "non-finite", "untrained"]


@dataclass
class Spike:
    step: int
    kind: Kind
    what: str  # What happened, and where first, in words.
    layer: str | None = None  # As in the names of the metrics `layer/LAYER/...`.
    figure: str | None = None  # The last part of that name, for the figure in which it began.
    until: int | None = None  # The last step of a jump, once the run has come back to where it was.
    # If the loss went on rising: the step and the value of its highest point.
    peak_step: int | None = None
    peak_loss: float | None = None
    is_skipped: bool = False  # Whether the optimizer left the step's update out.

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})

    @property
    def is_avoidable(self) -> bool:
        """Whether a branch that skips this step would train otherwise."""
        return self.kind != "untrained" and not self.is_skipped

    def __str__(self) -> str:
        if self.kind != "jump" and not self.is_skipped:
            return f"diverged at step {self.step:,}: {self.what}"
        ending = "; the optimizer skipped that step" if self.is_skipped else ""
        if self.peak_step:
            ending += f"; the loss peaked at {self.peak_loss:.3g} in step {self.peak_step:,}"
        if self.until and self.until > self.step:
            ending += f"; it lasted until step {self.until:,}"
        return f"spike at step {self.step:,}: {self.what}{ending}"


def name_of_layer(layer: str) -> str:
    return f"layer {layer}" if layer.isdigit() else f"the {layer}" if layer.isalpha() else layer.replace("_", " ")


def write_spikes(run: str, spikes: Sequence[Spike]) -> None:
    if not spikes:
        store_for(run).delete(f"{run}/{SPIKES_FILE}")
        return
    text = json.dumps({"format": FORMAT, "spikes": spikes}, default=vars, indent=1)
    store_for(run).write(f"{run}/{SPIKES_FILE}", text.encode())


def read_spikes(run: str) -> list[Spike]:
    """A run that has had no spike has no file."""
    if (data := store_for(run).read(url := f"{run}/{SPIKES_FILE}")) is None:
        return []
    try:
        stored = json.loads(data)
        require_format(url, stored["format"], FORMAT)
        return [Spike.from_json(each) for each in stored["spikes"]]
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise InputError(f"{url} is damaged; restore it, or redo that run with --force") from None


def spikes_to_show(run: str) -> list[Spike]:
    """A damaged file must not stop a listing or a report. `stepstone verify` names it."""
    with contextlib.suppress(InputError):
        return read_spikes(run)
    return []


def describe_spikes(spikes: Sequence[Spike]) -> Iterator[str]:
    """Of many spikes, describe the first ones and the last, which may be a divergence."""
    yield from map(_in_hindsight, spikes[:-1][: _MOST_DESCRIBED - 1])
    if (more := len(spikes) - _MOST_DESCRIBED) > 0:
        yield f"{more:,} more spikes are in {SPIKES_FILE}"
    yield from map(_in_hindsight, spikes[-1:])


def _in_hindsight(spike: Spike) -> str:
    is_open = spike.kind == "jump" and spike.until is None and not spike.is_skipped
    return f"{spike}; the run has not come back from it" if is_open else str(spike)


def summarise_spikes(spikes: Sequence[Spike]) -> str:
    """Name the first spike and any divergence, in a few words."""

    def place_of(spike: Spike) -> str:
        return f"at step {spike.step:,}" + (f" in {name_of_layer(spike.layer)}" if spike.layer else "")

    survived = [each for each in spikes if each.kind == "jump" or each.is_skipped]
    count = "spike" if len(survived) == 1 else f"{len(survived):,} spikes, the first"
    parts = [f"{count} {place_of(each)}" for each in survived[:1]]
    return "; ".join(parts + [f"diverged {place_of(each)}" for each in spikes[len(survived) :]])


def branch_around(name: str, spikes: Sequence[Spike], *, is_finished: bool) -> str | None:
    """Return the source of a branch that leaves out the spikes. In it, `run` stands for the run's step."""
    if not (avoidable := [each for each in spikes if each.is_avoidable]):
        return None
    shown = avoidable[:-1][: _MOST_AVOIDED - 1] + avoidable[-1:]
    notes = [] if is_finished else ["stop the run first, and take it out of the steps that you run"]
    if more := len(avoidable) - len(shown):
        notes.append(f"{more:,} more spikes are in {SPIKES_FILE}")
    parent, own_name = "run" if is_finished else "run.nonblocking()", json.dumps(f"{name}-skip", ensure_ascii=False)
    skip = ", ".join(dict.fromkeys(map(_steps_in_source, shown)))
    call = f"branch_step({own_name}, {parent}, at={min(each.step for each in shown) - 1}, skip=[{skip}])"
    return f"{call}  # {'; '.join(notes)}" if notes else call


def _steps_in_source(spike: Spike) -> str:
    """A burst of bad batches looks like the recovery from one, so all steps of a spike that has ended are skipped."""
    if spike.until and spike.until > spike.step:
        return f"*range({spike.step}, {spike.until + 1})"
    return f"{spike.step}, {spike.peak_step}" if spike.peak_step else str(spike.step)
