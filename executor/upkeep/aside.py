"""List the outputs that were set aside, and say which of them are the only copy of something."""

from dataclasses import dataclass
from typing import Any

from executor.identity.equivalence import KEY_LENGTH
from executor.records import layout
from executor.records.outputs import lost_files
from executor.records.state import Result, build_part
from executor.upkeep.foreign import why_foreign
from executor.upkeep.inventory import Inventory, Stored
from infra.storage import store_for


@dataclass
class Aside:
    path: str
    bytes: int
    note: str
    only_copy: str | None  # Why nothing else has what it holds.


def list_aside(inventory: Inventory) -> list[Aside]:
    filling = {step.state.clearing.aside for step in inventory.steps if step.state.clearing}
    found = []
    for folder in inventory.aside_folders:
        store = store_for(folder)
        for name in sorted(set(store.children(folder).folders) - filling):
            if data := store.read(url := f"{folder}/{name}/about"):
                about, sizes = layout.decode(data, url), store.sizes(f"{folder}/{name}/files")
                only_copy = _why_only_copy(about, sizes, inventory) if sizes else None
                note = f"{about['name']}: {about['reason']}"
                found.append(Aside(f"{folder}/{name}", sum(sizes.values()), note, only_copy))
    return found


def _why_only_copy(about: dict[str, Any], sizes: dict[str, int], inventory: Inventory) -> str | None:
    result = build_part(Result, about["result"]) if about.get("result") else None
    if not result and not about.get("recipe"):
        return "nothing records how its files were made"
    # Earlier releases did not say whether a step had found files, which only one with an overridden path can.
    is_overridden = about["folder"][: -KEY_LENGTH - 1] != about["name"].rpartition("/")[2]
    if why := why_foreign(sizes, result, found_files=about.get("found_files", is_overridden)):
        return why
    if not result and not about.get("checkpoint"):
        return None
    steps = [
        step
        for step in inventory.steps
        if step.path.rpartition("/")[2] == about["folder"] and step.state.name == about["name"]
    ]
    if steps and all(map(_has_finished, steps)):
        return None
    return f"{about['name']} has not finished again, so this is its only {'result' if result else 'checkpoint'}"


def _has_finished(step: Stored) -> bool:
    """Whether a step has a result with all its files, or had one that was cleaned up."""
    if result := step.state.result:
        return not any(lost_files(step.path, result))
    return step.state.removed_id is not None
