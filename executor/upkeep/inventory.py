"""Find the steps under a prefix."""

import re
import time
from dataclasses import dataclass

from executor.records import layout
from executor.records.lease import known_dead
from executor.records.runs import read_runs
from executor.records.state import State, read_state
from infra import InputError
from infra.errors import suggest
from infra.storage import read_each, store_for


@dataclass
class Stored:
    key: str
    path: str
    state: State

    @property
    def status(self) -> str:
        state = self.state
        if state.result:
            return "done" if state.result.outcome == "success" else state.result.outcome
        if state.holder and not known_dead(state.holder):
            return "running"
        return "failed" if state.failure else "unfinished" if state.recipe or state.clearing else "removed"

    @property
    def age_seconds(self) -> float:
        """Since it finished, or else since it was last worked on."""
        return time.time() - (self.state.result.finished if self.state.result else self.state.updated)


class Inventory:
    """A folder is a step only if it holds a state that bears its name. Any other is looked into, and left alone."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.steps: list[Stored] = []
        self.unreadable: list[str] = []  # Why, for each record that is damaged or from a newer format.
        if not any(store_for(prefix).children(prefix)):
            raise InputError(f"there is nothing at {prefix}; name the prefix with --prefix or STEPSTONE_PREFIX")
        level = [prefix]
        while level:
            level = [folder for inner in read_each(self._visit, level).values() for folder in inner]
        self.steps.sort(key=lambda step: (step.state.name, step.state.updated))

    def find(self, wanted: str) -> Stored:
        """By path, by name, by that of a search that chose it, or by the first digits of its hash."""
        key = wanted.rstrip("/").removeprefix(f"{self.prefix}/")
        present = [step for step in self.steps if step.status != "removed"]
        matches = (
            [step for step in self.steps if key == step.key or key.endswith(f"/{step.key}")]
            or [step for step in present if step.state.name == key]
            or self.chosen_by(key)
            or [step for step in present if step.key.startswith(key) or step.key.rpartition("-")[2].startswith(key)]
        )
        if len(matches) > 1 or (matches and not key):
            raise InputError(f"{wanted!r} could be {' or '.join(step.key for step in matches[-8:])}; name one of them")
        if not matches:
            names = list(dict.fromkeys(step.state.name for step in present))[:50]
            remedy = self.unreadable[0] if self.unreadable else suggest(key, names) if names else "it holds none"
            raise InputError(f"there is no step {wanted!r} under {self.prefix}; {remedy}")
        return matches[0]

    def chosen_by(self, search: str) -> list[Stored]:
        """In the latest run in which a search of that name chose anything."""
        named = (step for run in read_runs(self.prefix) for step in run["steps"] if step["name"] == search)
        winners = [winner for step in named if (winner := step.get("search", {}).get("winner"))]
        return [step for step in self.steps if step.key in winners[-1:]]

    def matching(self, pattern: str | None) -> list[Stored]:
        try:
            search = re.compile(pattern or "").search
        except re.error as error:
            raise InputError(f"{pattern!r} is not a regular expression: {error}") from None
        return [
            step for step in self.steps if step.status != "removed" and (search(step.key) or search(step.state.name))
        ]

    def _visit(self, folder: str) -> list[str]:
        inner = store_for(folder).children(folder).folders
        if layout.META in inner and folder != self.prefix:
            try:
                if state := read_state(folder):
                    self.steps.append(Stored(folder.removeprefix(f"{self.prefix}/"), folder, state))
                    return []
            except InputError as error:
                self.unreadable.append(str(error))
                return []
        return [f"{folder}/{name}" for name in inner if name != layout.META]
