"""Find the steps under a prefix."""

import functools
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from executor.records import layout
from executor.records.lease import known_dead
from executor.records.runs import read_runs
from executor.records.state import State, read_state
from executor.records.status import is_running
from infra import InputError
from infra.errors import suggest
from infra.storage import read_each, store_for
from infra.storage.schemes import is_remote

_HASH = re.compile(r"-[0-9a-f]{6,}(?=/|$)")  # Marin's paths, which a step may have adopted, have six digits.


@dataclass
class Stored:
    key: str
    path: str
    state: State

    @property
    def label(self) -> str:
        """The status as users see it. A step that is done shows its outcome instead, unless that is success."""
        result = self.state.result
        return result.outcome if result and result.outcome != "success" else self.status

    @property
    def status(self) -> Literal["done", "running", "failed", "unfinished", "removed"]:
        state = self.state
        if state.result:
            return "done"
        if is_running(state):
            return "running"
        return "failed" if state.failure else "unfinished" if state.spec or state.clearing else "removed"

    @property
    def is_leased(self) -> bool:
        """Whether anybody may still be at work on it. Unlike `status`, this trusts no other machine's clock."""
        return not self.state.result and self.state.holder is not None and not known_dead(self.state.holder)

    @property
    def age_seconds(self) -> float:
        """The time since the step finished or, if it has not, since it was last worked on."""
        return time.time() - (self.state.result.finished if self.state.result else self.state.updated)

    def has_path(self, given: str) -> bool:
        """Whether a pattern is this step's path, as it is or between `^` and `$`."""
        if given in (f"^{self.key}$", f"^{re.escape(self.key)}$"):
            return True
        given = given.rstrip("/")
        return given in (self.key, self.path) or ("/" in given and os.path.abspath(given) == self.path)

    def is_named(self, given: str) -> bool:
        """Whether a pattern is this step's whole name or path, and does not merely match it."""
        name = self.state.name
        return given in (name, f"^{name}$", f"^{re.escape(name)}$") or self.has_path(given)


class Inventory:
    """The steps under a prefix. A folder is a step only if it has a state under its own name; others are searched."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.steps: list[Stored] = []
        self.unreadable: list[str] = []  # An error for each record that is damaged or has a newer format.
        if not any(store_for(prefix).children(prefix)):
            raise InputError(f"there is nothing at {prefix}; name the prefix with --prefix or STEPSTONE_PREFIX")
        self.aside_folders = [layout.shared_folder(prefix, "aside")]  # Each further disk adds another.
        self._links: list[str] = []
        self._visited: set[str] = set()
        self._search(prefix)
        while self._links:  # Follow links last, so that a folder with two names is listed under its real one.
            if _should_follow_link(link := self._links.pop(0), prefix):
                self._search(link)
        self.steps.sort(key=lambda step: (step.state.name, step.state.updated))

    def find(self, wanted: str, *, exactly: bool = False, prefers_running: bool = False) -> Stored:
        """Find one step by its path, its name, the name of a search that chose it, or the first digits of its hash.

        Unless `exactly`, the beginning of a name will do too, as long as it is not the whole name of another step.
        """
        key = wanted.rstrip("/").removeprefix(f"{self.prefix}/")
        present = [step for step in self.steps if step.status != "removed"]
        running = [step for step in present if prefers_running and step.state.name == key and step.status == "running"]
        matches = (
            running
            or [step for step in self.steps if key == step.key or key.endswith(f"/{step.key}")]
            or [step for step in present if step.state.name == key]
            or self.chosen_by(key)
        )
        if not matches and key in self._names_in_runs.values():
            problem = next((text for text in self.unreadable if f"/{key}-" in text), None)
            raise InputError(
                problem or f"{key} has no output, and has not started; `stepstone ls` lists those that have"
            )
        matches = matches or [step for step in present if _begins_with(step, key, exactly=exactly)]
        if len(matches) > 1 or (matches and not key):
            raise InputError(f"{wanted!r} could be {' or '.join(step.key for step in matches[-8:])}; name one of them")
        if not matches:
            names = list(dict.fromkeys(step.state.name for step in present))[:50]
            remedy = self.unreadable[0] if self.unreadable else suggest(key, names) if names else "it holds none"
            raise InputError(f"there is no step {wanted!r} under {self.prefix}; {remedy}")
        return matches[0]

    def chosen_by(self, search: str) -> list[Stored]:
        """Return the step that a name last stood for: the winner of a search, or the output of a renamed step."""
        named = [step for run in read_runs(self.prefix, damaged=[]) for step in run["steps"] if step["name"] == search]
        winners = [key for step in named if (key := step["search"]["winner"] if "search" in step else step["key"])]
        return [step for step in self.steps if step.key in winners[-1:]]

    def recorded_names(self) -> dict[str, str]:
        """Return each key's name in the latest run that used it, or else in its state. Steps can be renamed."""
        return {step.key: step.state.name for step in self.steps} | self._names_in_runs

    def matching(self, pattern: str | None, *, by_new_names: bool = False) -> list[Stored]:
        """Return the steps whose names match a pattern, or whose path it is. The digits of a hash never match.

        With `by_new_names`, a step that was renamed is also matched by its name in the latest run that used it.
        """
        present = [step for step in self.steps if step.status != "removed"]
        try:
            search = re.compile(pattern or "").search
        except (re.error, TypeError) as error:
            if isinstance(pattern, str) and (named := [step for step in present if step.is_named(pattern)]):
                return named
            raise InputError(f"{pattern!r} is not a regular expression: {error}") from None
        new_names = self._names_in_runs if by_new_names and pattern else {}
        return [
            step
            for step in present
            if any(map(search, (step.state.name, new_names.get(step.key, step.state.name), _HASH.sub("", step.key))))
            or step.is_named(str(pattern))
        ]

    @functools.cached_property
    def _names_in_runs(self) -> dict[str, str]:
        return {step["key"]: step["name"] for run in read_runs(self.prefix, damaged=[]) for step in run["steps"]}

    def _search(self, top: str) -> None:
        level = [top]
        while level:
            level = [folder for inner in read_each(self._visit, level).values() for folder in inner]

    def _visit(self, folder: str) -> list[str]:
        """Record the folder if it is a step. Otherwise return its subfolders, to be searched next."""
        if (real := folder if is_remote(folder) else os.path.realpath(folder)) in self._visited:
            return []
        self._visited.add(real)
        if not is_remote(folder) and not os.access(folder, os.R_OK):  # Skip private folders such as `lost+found`.
            return []
        inner, files = store_for(folder).children(folder)
        try:
            state = read_state(folder) if layout.META in inner and folder != self.prefix else None
        except InputError as error:
            self.unreadable.append(str(error))
            return []
        if state:
            self.steps.append(Stored(folder.removeprefix(f"{self.prefix}/"), folder, state))
            return []
        if layout.META in inner and folder != self.prefix:
            self.aside_folders.append(layout.shared_folder(folder, "aside"))
        self._links += sorted(
            link for name in files if name != layout.META and os.path.isdir(link := f"{folder}/{name}")
        )
        return [f"{folder}/{name}" for name in inner if name != layout.META]


def _begins_with(step: Stored, start: str, *, exactly: bool) -> bool:
    name, _, digits = step.key.rpartition("-")
    if exactly:
        return len(given := start.removeprefix(f"{name}-")) >= 4 and digits.startswith(given)
    return step.key.startswith(start) or digits.startswith(start)


def _should_follow_link(link: str, prefix: str) -> bool:
    """Whether to follow a link: not if it leads above the prefix, or into another prefix (not ours to clean up)."""
    target, own = Path(link).resolve(), Path(prefix).resolve()
    others = [folder for folder in (target, *target.parents) if not own.is_relative_to(folder)]
    is_foreign = any(os.path.isdir(layout.shared_folder(str(folder), "runs")) for folder in others)
    return not own.is_relative_to(target) and not is_foreign
