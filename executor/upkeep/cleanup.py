"""Decide what may be deleted, and delete it so that a step with missing files never looks cached."""

import os
import shlex
import time
from dataclasses import dataclass
from typing import Literal

from executor.identity.equivalence import KEY_LENGTH
from executor.records import layout, returned
from executor.records.clearing import begin_clearing, finish_clearing
from executor.records.keep_requests import requesters
from executor.records.lease import Lease, LeaseLost, LeaseWatch
from executor.records.outputs import links_in, own_files
from executor.records.readers import Readers
from executor.records.runs import last_references, read_runs, referenced_by
from executor.records.state import State, encode_state, parse_state
from executor.upkeep.aside import Aside, list_aside
from executor.upkeep.foreign import why_foreign
from executor.upkeep.inventory import Inventory, Stored
from infra import InputError
from infra.errors import FULL_DISK
from infra.storage import read_each, store_for
from infra.storage.disk import DiskStore

RECENT_SECONDS = 30 * 86400
_LONGEST_LEASE_SECONDS = 7 * 86400  # A lease that looks older than this is watched, and taken if it is not renewed.
_ROOM_FOR_RECORDS_BYTES = 2**24


@dataclass(frozen=True)
class Choice:
    """The filters that select steps to delete. A step must match all that are given."""

    name: str | None = None
    older_than_seconds: float | None = None
    unreferenced: bool = False

    def __bool__(self) -> bool:
        return self.name is not None or self.older_than_seconds is not None or self.unreferenced


@dataclass
class Garbage:
    kind: Literal["set aside", "abandoned", "selected"]
    path: str
    bytes: int
    note: str
    kept: str | None = None  # Why it is not deleted after all.
    step: Stored | None = None


def find_garbage(inventory: Inventory, choice: Choice) -> list[Garbage]:
    """List what `choice` selects or, if it is empty, the set-aside files and abandoned attempts."""
    if choice.name and (named := _aside_at(choice.name, inventory)):
        return [_as_garbage(each, None) for each in named]
    if choice.name and not inventory.matching(choice.name):
        raise InputError(f"--name {choice.name!r} matches no step; `stepstone ls` lists them")
    runs = read_runs(inventory.prefix)
    latest = {key for run in runs for key in referenced_by(run)}
    span = RECENT_SECONDS if choice.older_than_seconds is None else choice.older_than_seconds
    recent = {key for key, when in last_references(runs).items() if time.time() - when < span}
    recent |= {step.key for step in inventory.steps if step.age_seconds < span}
    in_use = latest | recent
    found = []
    if choice:
        spared = in_use if choice.unreferenced else set() if choice.older_than_seconds is None else recent
        steps = [step for step in inventory.matching(choice.name) if step.key not in spared]
    else:
        steps = [step for step in inventory.steps if _is_abandoned(step, in_use)]
        found = [_as_garbage(each, _with_remedy(each.only_copy, each.path)) for each in list_aside(inventory)]
    files = read_each(own_files, [step.path for step in steps])
    reading = {
        key: reader for reader in Readers(inventory.prefix).notices().values() if reader for key in reader.inputs
    }
    for step in steps:
        state, kept = step.state, None
        if step.is_leased and state.holder and step.age_seconds < _LONGEST_LEASE_SECONDS:
            kept = f"leased by {state.holder.who}"
        elif step.key in reading:
            kept = f"being read by {reading[step.key]}"
        elif state.pinned:
            kept = "pinned"
        elif not (choice.name and step.is_named(choice.name)):
            why = why_foreign(files[step.path], state.result, found_files=state.found_files)
            kept = _with_remedy(why, step.path)
        size = sum(files[step.path].values())
        found.append(Garbage("selected" if choice else "abandoned", step.path, size, step.label, kept, step))
    _keep_parents(found, inventory, in_use)
    _keep_link_targets(found, inventory)
    return found


def delete(prefix: str, garbage: Garbage) -> None:
    """Delete one item. A step is checked again first: if it has come into use, it stays and `kept` says why."""
    if garbage.step:
        garbage.kept = _delete_step(prefix, garbage.step)
    else:
        store = store_for(garbage.path)
        # The `about` file goes last, so the folder is still recognised after a crash.
        store.delete_folder(f"{garbage.path}/files")
        store.delete_folder(garbage.path)


def _keep_parents(found: list[Garbage], inventory: Inventory, referenced: set[str]) -> None:
    """Keep each step whose checkpoint is the start of a branch that is staying or has yet to run."""
    to_delete = {garbage.step.key: garbage for garbage in found if garbage.step and not garbage.kept}
    branches = read_each(lambda key: requesters(to_delete[key].path), to_delete)
    removed = {step.key for step in inventory.steps if step.status == "removed"}
    staying = ({step.key for step in inventory.steps} | referenced) - removed - to_delete.keys()
    while needed := {key: branch for key in to_delete for branch in branches[key] if branch in staying}:
        for key, branch in needed.items():
            to_delete.pop(key).kept = f"{branch} starts from its checkpoint"
            staying.add(key)


def _keep_link_targets(found: list[Garbage], inventory: Inventory) -> None:
    """Keep each step whose folder a staying step's output links into."""
    to_delete = {garbage.step.key: garbage for garbage in found if garbage.step and not garbage.kept}
    staying = [step for step in inventory.steps if step.key not in to_delete]
    for step in staying:
        if to_delete and step.state.result:
            for target in links_in(step.path, step.state.result).values():
                keys = [
                    key for key in to_delete if f"{target}/".startswith(f"{os.path.realpath(to_delete[key].path)}/")
                ]
                for key in keys:
                    (garbage := to_delete.pop(key)).kept = f"{step.key} links to its files"
                    staying += [garbage.step] if garbage.step else []


def _is_abandoned(step: Stored, in_use: set[str]) -> bool:
    """Whether a step is unfinished, and no run is likely to resume it."""
    state = step.state
    if state.clearing and state.clearing.aside is None and not step.is_leased:
        return True  # An earlier clean-up was cut short.
    adopted = step.key[: -KEY_LENGTH - 1] != state.name  # An overridden folder may contain files from elsewhere.
    return not (state.result or state.clearing or step.status == "removed" or adopted or step.key in in_use)


def _aside_at(given: str, inventory: Inventory) -> list[Aside]:
    """Return the set-aside output whose path is given: in full, from the prefix, or from the current folder."""
    if "/aside/" not in (given := given.rstrip("/").removesuffix("/files")):
        return []
    paths = (given, f"{inventory.prefix}/{given}", os.path.abspath(given))
    return [each for each in list_aside(inventory) if each.path in paths]


def _as_garbage(aside: Aside, kept: str | None) -> Garbage:
    return Garbage("set aside", aside.path, aside.bytes, aside.note, kept)


def _with_remedy(why_kept: str | None, path: str) -> str | None:
    return why_kept and f"{why_kept}; to delete it all the same, pass --name {shlex.quote(path)}"


def _delete_step(prefix: str, step: Stored) -> str | None:
    before = step.state

    def claim(state: State | None) -> State | None:
        if state is None or state.pinned or state.attempt_number != before.attempt_number:
            return None
        begin_clearing(state, "clean-up", keep=False)
        return state

    def restore(state: State) -> None:
        vars(state).update(
            {name: value for name, value in vars(before).items() if name not in ("holder", "attempt_number")}
        )

    watch = LeaseWatch()
    if before.holder and step.age_seconds > _LONGEST_LEASE_SECONDS:
        watch.wait_for_renewal_or_expiry(step.path)
    try:
        lease = Lease.take(step.path, watch, claim)
    except OSError as error:
        if error.errno not in FULL_DISK or not _make_room(prefix, step, watch):
            raise
        lease = Lease.take(step.path, watch, claim)
    if lease is None:
        return "it has just been pinned or leased"
    try:
        if readers := Readers(prefix).of(step.key):
            lease.release(restore)
            return f"being read by {readers[0]}"
        finish_clearing(prefix, lease)
        _delete_logs(step.path)
        # The state stays, since a bucket cannot delete on a condition, and attempt numbers must never start over.
        lease.release(lambda state: state.endings.clear())
    except LeaseLost as lost:
        return str(lost)
    finally:
        lease.close()
    return None


def _make_room(prefix: str, step: Stored, watch: LeaseWatch) -> bool:
    """Free space on a disk too full to write a lease, and return whether that worked.

    The state is hidden first, so that the step does not look cached while its largest files are deleted.
    """
    store, url = DiskStore(), layout.state_url(step.path)
    if (data := store.read(url)) is None:
        return False
    state = parse_state(data, url)
    if state.pinned or state.attempt_number != step.state.attempt_number or not watch.is_free(state.holder):
        return False
    if state.clearing and state.clearing.aside:  # Its files are on their way to being set aside, and must stay whole.
        return False

    def delete_largest_files() -> bool:
        if Readers(prefix).of(step.key):
            return False
        freed = 0
        for name, size in sorted(own_files(step.path).items(), key=lambda each: -each[1]):
            if freed < _ROOM_FOR_RECORDS_BYTES:
                store.delete(f"{step.path}/{name}")
                freed += size
        _delete_logs(step.path)
        return True

    begin_clearing(state, "clean-up", keep=False)
    return store.swap_on_full_disk(url, encode_state(state), data, delete_largest_files)


def _delete_logs(path: str) -> None:
    store, meta = store_for(path), layout.meta_folder(path)
    for name in store.children(meta).files:
        if name.startswith(("log-", returned.FILE_PREFIX)):
            store.delete(f"{meta}/{name}")
