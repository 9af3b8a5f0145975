"""Find the differences between two `StepSpec`s, and describe them in words."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from executor.identity import observed
from executor.identity.code import LIVE
from executor.identity.equivalence import without_hash
from executor.identity.fingerprints import LOGGER_TEXT
from executor.identity.orders import is_reordered
from executor.identity.syntax import same_code
from executor.identity.texts import decode
from executor.identity.values import ROOT
from executor.records.state import StepSpec, is_as_read
from executor.secrets import has_placeholder, same_but_for_secrets

UNDER_WAY = "under way"  # Stands for the content id of an input that is being redone.

Kind = Literal["value", "code", "input", "stepstone", "order", "file", "variable", "package", "damage", "release"]

_LONGEST_VALUE = 60
_TEXTS = ("identity", "recorded", "runtime", "code", "details", "reads")
_KINDS_OF_USE: dict[str, Kind] = {observed.VARIABLE: "variable", observed.PACKAGE: "package"}


@dataclass(frozen=True)
class Change:
    kind: Kind
    field: str
    old: str | None
    new: str | None

    @property
    def moves_input(self) -> bool:
        return decode(self.old).kind == decode(self.new).kind == "input"

    def __str__(self) -> str:
        if self.kind == "code":
            return f"code of {self.field} " + ("is new" if not self.old else "changed" if self.new else "is gone")
        if self.kind == "stepstone":
            edit = "was made with an uncommitted edit to" if self.old else "would run an uncommitted edit to"
            return f"it {edit} Stepstone's {self.field}" + (", which has changed since" if self.old else "")
        if self.kind == "input":
            return f"input {self.field} {self._describe_input_change()}"
        if self.kind == "order":
            return f"{self.field}: the order of its keys changed"
        if self.kind == "release":
            return f"an earlier release may have made it wrongly: {self.new}"
        if self.kind == "damage":
            return f"its file {self.field} {self.new}"
        if self.kind == "package":
            return f"it was begun with {self.field} {self.old}, and this is {self.new}"
        if self.kind in ("file", "variable"):
            return f"{self.field if self.kind == 'file' else f'the variable {self.field}'} {self._describe_use()}"
        old, new = decode(self.old), decode(self.new)
        if self.moves_input and without_hash(old.value) == without_hash(new.value):
            return f"{self.field}: input {without_hash(new.value)} moved"
        if old.kind == "function" and old == new:
            return f"{self.field}: the code of {new.value}, or a value that it holds, changed"
        if old.kind == new.kind == "file" or {old.kind, new.kind} <= {"digest", "function"}:
            return f"{self.field}: the content changed"
        return "{}: {} → {}".format(self.field, *_abridge(self.old or "(unset)", self.new or "(unset)"))

    def _describe_use(self) -> str:
        if self.old == observed.UNSTEADY:
            return "changed while the step ran"
        if self.old in (observed.ABSENT, observed.LOOKED_FOR, observed.NOT_SET):
            return "is new" if self.kind == "file" else "is now set"
        if self.new in (observed.ABSENT, observed.NOT_SET):
            return "is gone" if self.kind == "file" else "is no longer set"
        return "has other files" if (self.new or "").startswith("<names") else "changed"

    def _describe_input_change(self) -> str:
        old, new = self.old or "", self.new or ""
        if new.startswith(UNDER_WAY):
            return "is being redone"
        if not old.startswith(("checkpoint", "nothing")):
            return "was redone"
        return f"has advanced: {old} → {new if new.startswith(('checkpoint', 'nothing')) else 'finished'}"


def changes(old: StepSpec, new: StepSpec, *, identity: bool, unversioned: Collection[str] = ()) -> list[Change]:
    """List the differences between two specs. `unversioned` names globals to ignore, never fields of the config."""
    found = _changes(old, new, identity, unversioned)
    return found and _changes(_comparable(old, new), new, identity, unversioned)


def _changes(old: StepSpec, new: StepSpec, identity: bool, unversioned: Collection[str]) -> list[Change]:
    def tracked(found: list[Change]) -> list[Change]:
        return [each for each in found if not any(is_within(each.field, name) for name in unversioned)]

    found = identity_changes(old, new) if identity else []
    if old.recorded != new.recorded:
        fields = (old.recorded.keys() | new.recorded.keys()) - new.runtime.keys()
        fields -= {change.field for change in found}
        found += value_changes(old.runtime | old.recorded | old.identity, new.recorded | new.identity, fields)
    if old.code != new.code:
        found += tracked(_code_changes(old.code, new.code))
    if old.details != new.details:
        found += [each for each in _detail_changes(old, new, found) if each.field != "fn" or "fn" not in unversioned]
    if old.reads != new.reads and old.reads is not None and new.reads is not None:
        # A name in only one spec was added or removed with the code that reads it, so skip it.
        differing = value_changes(old.reads, new.reads, old.reads.keys() & new.reads.keys())
        found += [_as_variable(change) for change in tracked(differing) if not _is_explained(change, found)]
    if old.orders != new.orders:
        reordered = [
            Change("order", name, text, new.orders.get(name, text)) for name, text in sorted(old.orders.items())
        ]
        found += [
            change
            for change in tracked(reordered)
            if is_reordered(change.old or "", change.new or "") and not _is_explained(change, found)
        ]
    if old.observed != new.observed:
        named = {(change.kind, change.field) for change in found}
        found += [each for each in _changes_in_use(old, new, unversioned) if (each.kind, each.field) not in named]
    for key, now in new.inputs.items():
        if not is_as_read(old.inputs.get(key, now), now):
            found.append(Change("input", key, old.inputs[key], now))
    return found


def identity_changes(old: StepSpec, new: StepSpec) -> list[Change]:
    before = _aligned(old.identity, new.identity)
    found = value_changes(before, new.identity, before.keys() | new.identity.keys())
    if old.version != new.version:
        found.insert(0, Change("value", "version", repr(old.version), repr(new.version)))
    return found


def value_changes(old: dict[str, str], new: dict[str, str], fields: Iterable[str]) -> list[Change]:
    return [
        Change("value", name, old.get(name), new.get(name)) for name in sorted(fields) if old.get(name) != new.get(name)
    ]


def without_detail(found: list[Change]) -> list[Change]:
    """If a whole part of the config was added or removed, keep that change and drop those of the fields inside it."""
    parts: tuple[str, ...] = ()
    kept = []
    for change in found:
        if change.kind != "value" or not (None in (change.old, change.new) and change.field.startswith(parts)):
            kept.append(change)
            if change.kind == "value" and len(parts) < 300:
                parts += tuple(change.field + mark for mark in ".[{")
    return kept


def summarise(found: list[Change], most: int = 3) -> str:
    rest = f"; and {len(found) - most} more" if len(found) > most else ""
    return "; ".join(map(str, found[:most])) + rest


def is_within(field: str, part: str) -> bool:
    """Whether a field or a dotted name is `part`, or lies inside it."""
    return field == part or field.startswith(tuple(part + mark for mark in ".[{ "))


def _changes_in_use(old: StepSpec, new: StepSpec, unversioned: Collection[str]) -> Iterator[Change]:
    for key in sorted(old.observed.keys() & new.observed.keys()):
        if not observed.is_same(old.observed[key], new.observed[key]) and not observed.is_marked(key, unversioned):
            kind: Kind = _KINDS_OF_USE.get(key.partition(" ")[0], "file")
            yield Change(kind, observed.shown_name(key), old.observed[key], new.observed[key])


def _comparable(old: StepSpec, new: StepSpec) -> StepSpec:
    """Return `old` without the differences that come only from how it was recorded."""
    parts = {name: getattr(old, name) for name in _TEXTS if getattr(old, name) != getattr(new, name)}
    parts = {name: _aligned(entries, getattr(new, name) or {}) for name, entries in parts.items() if entries}
    if old.omitted is None and new.omitted:  # It has the state of each logger, and the digest of each credential.
        for name, entries in parts.items():
            now = getattr(new, name) or {}
            loggers = [field.partition(" (")[0] for field, text in now.items() if LOGGER_TEXT in text[:20]]
            kept = {
                field: text for field, text in entries.items() if not any(is_within(field, each) for each in loggers)
            }
            omitted = {*(new.omitted if name in ("details", "reads") else ()), *(entries.keys() - kept.keys())}
            parts[name] = kept | {field: now[field] for field in omitted & now.keys()}
    return replace(old, **parts) if parts else old


def _aligned(old: dict[str, str], new: dict[str, str]) -> dict[str, str]:
    """Give `old` the names and texts of `new`, wherever the two differ only in which secrets were masked."""
    if old == new:
        return old
    masked = [name for name in old.keys() ^ new.keys() if has_placeholder(name)]
    pairs = ((one, other) for one in old.keys() - new.keys() for other in new.keys() - old.keys()) if masked else ()
    renamed = {one: other for one, other in pairs if same_but_for_secrets(one, other)}
    old = {renamed.get(name, name): text for name, text in old.items()}
    return {name: new[name] if same_but_for_secrets(text, new.get(name)) else text for name, text in old.items()}


def _as_variable(change: Change) -> Change:
    is_variable = any(decode(text) == ("digest", "variable") for text in (change.old, change.new))
    return replace(change, kind="variable") if is_variable else change


def _code_changes(old: dict[str, str], new: dict[str, str]) -> list[Change]:
    differing = value_changes(old, new, old.keys() | new.keys())
    edits = [
        Change("code", each.field, each.old, each.new)
        for each in differing
        if not each.field.endswith(LIVE) and not (each.old and each.new and same_code(each.old, each.new))
    ]
    # A global's value is known only where its module is loaded.
    values = [
        Change("value", each.field.removesuffix(LIVE), each.old, each.new)
        for each in differing
        if each.field.endswith(LIVE) and each.old and each.new
    ]
    return edits + [change for change in values if not _is_explained(change, edits)]


def _detail_changes(old: StepSpec, new: StepSpec, found: list[Change]) -> list[Change]:
    """List the changes in `details`.

    Fields whose canonical text also changed are skipped: that change is already reported or declared harmless.
    """
    if old.details is None or new.details is None:
        return []
    before, after = old.recorded | old.identity, new.recorded | new.identity
    changed_fields = [change.field for change in value_changes(before, after, before.keys() | after.keys())]
    differing = value_changes(old.details, new.details, old.details.keys() | new.details.keys())
    return [
        Change("value", each.field, each.old or before.get(each.field), each.new or after.get(each.field))
        for each in differing
        if not any(each.field == ROOT or is_within(field, each.field) for field in changed_fields)
        and not _is_explained(each, [change for change in found if change.kind == "code"])
    ]


def _is_explained(change: Change, found: list[Change]) -> bool:
    """Whether a change in `found` already covers this one: an edit to its source, or to the value that contains it."""
    new = decode(change.new)
    function = new.value if new.kind == "function" else None
    return any(
        is_within(change.field, other.field) or (other.kind == "code" and other.field == function) for other in found
    )


def _abridge(old: str, new: str) -> tuple[str, ...]:
    """Shorten two long values to the part where they begin to differ."""
    if max(len(old), len(new)) <= _LONGEST_VALUE:
        return old, new
    same = next(
        (at for at, (one, other) in enumerate(zip(old, new, strict=False)) if one != other), min(len(old), len(new))
    )
    start = max(0, same - _LONGEST_VALUE // 2)
    end = start + _LONGEST_VALUE
    lead = "…" if start > 0 else ""
    return tuple(lead + text[start:end] + ("…" if len(text) > end else "") for text in (old, new))
