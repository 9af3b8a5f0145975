"""The files of a run's checkpoints, and the checks that they are intact.

checkpoints/step-N-epoch-E/state        the arrays, by dotted name
checkpoints/step-N-epoch-E/files.json   the format, each file's size and checksum, the position in the data, and how
                                        many bytes of the metrics belong to this checkpoint
saved_metrics/epoch-E                   the rows of `metrics.jsonl` up to the newest checkpoint, for all checkpoints

N is the step, and E is the number of the attempt.
In format 1, `files.json` has no checksums, and each checkpoint holds a `metrics.jsonl` of its own.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from infra import InputError
from infra.checksums import checksum
from infra.errors import require_format
from infra.storage import store_for
from infra.storage.schemes import is_remote
from steps.formats.metrics_file import metrics_url, read_lines

FORMAT = 2

_NAME = re.compile(r"step-(\d+)-epoch-(\d+)(-kept)?")
_METRICS = re.compile(r"epoch-(\d+)")


class DamagedCheckpoint(InputError):
    def __init__(self, folder: str, problem: str) -> None:
        super().__init__(f"the checkpoint {folder} is damaged: {problem}; restore it, or redo that run with --force")
        self.problem = problem


def check_location(folder: str) -> None:
    """Refuse a bucket path with URL or glob characters, for which Orbax would write its files somewhere else."""
    if is_remote(folder) and (special := re.search(r"[*?[#%]", folder)):
        raise InputError(
            f"checkpoints in a bucket cannot have {special[0]!r} in their path, {folder}; rename the step or the prefix"
        )


def name_for(step: int, attempt: int, *, for_good: bool) -> str:
    return f"step-{step:07d}-epoch-{attempt}" + ("-kept" if for_good else "")


def step_of(name: str) -> int:
    return int(name.split("-")[1])


def is_kept_for_good(name: str) -> bool:
    return name.endswith("-kept")


def seal(folder: str, attempt: int, metrics: bytes, notes: dict[str, Any], checksums: dict[str, str]) -> None:
    """Complete a checkpoint whose arrays are written: save the metrics, and then write `files.json`, with `notes`.

    `checksums` are those of the files that the hosts have already made durable. Any other file is read here.
    """
    store, run = store_for(folder), _run_of(folder)
    store.write(f"{run}/saved_metrics/epoch-{attempt}", metrics)
    store.flush(run, [f"saved_metrics/epoch-{attempt}"])
    sizes = store.sizes(folder)
    if unseen := sorted(checksums.keys() - sizes.keys()):
        raise OSError(f"this host cannot see {folder}/{unseen[0]}; all hosts must share the prefix's storage")
    others = sorted(sizes.keys() - checksums.keys())
    store.flush(folder, others)
    listed = {
        "format": FORMAT,
        "sizes": sizes,
        "checksums": checksums | (store.checksums(folder, others) if others else {}),
        **notes,
        "metrics": {"bytes": len(metrics), "checksum": checksum(metrics)},
    }
    store.write(f"{folder}/files.json", json.dumps(listed | {"checksum": _checksum_of_listing(listed)}).encode())


def sealed_checkpoints(run: str) -> list[str]:
    """Name the complete checkpoints in the folder of a run that has not finished, oldest first."""
    store = store_for(run)
    names = filter(_NAME.fullmatch, store.children(f"{run}/checkpoints").folders)
    sealed = [name for name in names if "files.json" in store.children(f"{run}/checkpoints/{name}").files]
    return sorted(sealed, key=lambda name: [*map(int, re.findall(r"\d+", name))])


def prune(run: str, attempt: int, kept: list[str]) -> None:
    """Delete what this attempt and earlier ones wrote, except for the checkpoints in `kept` and the newest metrics."""
    store = store_for(run)
    for name in store.children(f"{run}/checkpoints").folders:
        if (match := _NAME.fullmatch(name)) and name not in kept and int(match[2]) <= attempt:
            store.delete_folder(f"{run}/checkpoints/{name}")
    for name in store.children(f"{run}/saved_metrics").files:
        if (match := _METRICS.fullmatch(name)) and int(match[1]) < attempt:
            store.delete(f"{run}/saved_metrics/{name}")


def read_listing(folder: str) -> dict[str, Any]:
    try:
        listed = json.loads(store_for(folder).read(f"{folder}/files.json") or b"")
        require_format(folder, listed["format"], FORMAT)
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise DamagedCheckpoint(folder, "files.json is missing or cannot be read") from None
    if (listed["format"] > 1 or "checksum" in listed) and listed.pop("checksum", None) != _checksum_of_listing(listed):
        raise DamagedCheckpoint(folder, "files.json does not match its checksum")
    return listed


def damaged_files(folder: str, listed: dict[str, Any], *, share: slice = slice(None)) -> Iterator[str]:
    """Yield a message for each damaged file. The hosts of a gang each check a `share` of the files."""
    store, names = store_for(folder), sorted(listed["sizes"])[share]
    sizes, expected = store.sizes(folder), listed.get("checksums", {})
    checksums = store.checksums(folder, expected.keys() & names)
    for name in names:
        if sizes.get(name) != listed["sizes"][name]:
            yield f"{name} is missing or truncated"
        elif checksums.get(name) != expected.get(name):
            yield f"{name} does not match its checksum"


def read_metrics(folder: str, listed: dict[str, Any]) -> bytes:
    """Read the metrics up to a checkpoint. They are a prefix of every later copy, and of the run's `metrics.jsonl`."""
    store, run = store_for(folder), _run_of(folder)
    if (wanted := listed.get("metrics")) is None:
        return read_lines(folder)
    copies = [f"{run}/saved_metrics/{name}" for name in store.children(f"{run}/saved_metrics").files]
    for url in (*copies, metrics_url(run)):
        if checksum(rows := (store.read(url) or b"")[: wanted["bytes"]]) == wanted["checksum"]:
            return rows
    raise DamagedCheckpoint(folder, "no copy of its metrics matches their checksum")


def check_checkpoints(run: str, names: list[str]) -> tuple[list[str], set[str]]:
    """Check the named checkpoints of a run. Return the problems, and the files checked against a checksum."""
    problems, checked = [], set[str]()
    for name in filter(_NAME.fullmatch, names):
        inside = f"checkpoints/{name}"
        try:
            listed = read_listing(f"{run}/{inside}")
            problems += [f"{inside}/{problem}" for problem in damaged_files(f"{run}/{inside}", listed)]
            checked |= {f"{inside}/{file}" for file in listed.get("checksums", ())}
            read_metrics(f"{run}/{inside}", listed)
        except DamagedCheckpoint as damage:
            problems.append(f"{inside}: {damage.problem}")
    return problems, checked


def _run_of(folder: str) -> str:
    return folder.rpartition("/checkpoints/")[0]


def _checksum_of_listing(listed: dict[str, Any]) -> str:
    return checksum(json.dumps(listed, sort_keys=True).encode())
