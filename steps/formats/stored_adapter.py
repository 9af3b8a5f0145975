"""What the result of a run with an adapter says of that adapter, and of the base that its checkpoints leave out."""

import json
import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from infra import InputError
from infra.checksums import checksum
from infra.storage import store_for
from steps.config.adapter import Lora
from steps.config.resolved_run import ResolvedRun
from steps.formats.checkpoint_files import step_of

# It takes a folder and names, as a store's `checksums` does. The hosts of a gang pass one that shares the reading.
Checksums = Callable[[str, list[str]], dict[str, str]]


@dataclass(frozen=True)
class StoredAdapter:
    lora: Lora
    base: str  # The folder of a run or of a Hugging Face model.
    base_from_run: str  # The same, relative to the run's folder. It still holds in a copy of the prefix.
    base_step: int | None
    base_digest: str
    base_dtype: str  # The type to which training rounded the base.

    @classmethod
    def of(cls, run: ResolvedRun, checksums: Checksums) -> Self:
        base, step = run.start.origin.weights, run.start.origin.step
        assert run.update.adapter
        relative = posixpath.relpath(f"/{base}", f"/{run.folder}")
        digest = _digest_of(base, step, checksums)
        return cls(run.update.adapter, base, relative, step, digest, run.update.precision.params)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(Lora(**stored["lora"]), **{name: value for name, value in stored.items() if name != "lora"})

    def find_base(self, run: str, checksums: Checksums) -> str:
        """Return the folder of the base of the run in the folder `run`. Refuse one that has changed."""
        ups = self.base_from_run.split("/").count("..")
        parts = run.split("/")
        beside = "/".join([*parts[: len(parts) - ups], *self.base_from_run.split("/")[ups:]])
        is_in_reach = ups <= len(parts) - (3 if "://" in run else 1) and ":" not in self.base_from_run
        for folder in dict.fromkeys([beside, self.base] if is_in_reach else [self.base]):
            if _digest_of(folder, self.base_step, checksums) == self.base_digest:
                return folder
        raise InputError(
            f"the run in {run} holds only an adapter, and its base {self.base} is gone or has changed; "
            "restore that, or redo the run with --force"
        )


def _digest_of(folder: str, step: int | None, checksums: Checksums) -> str:
    """Take the checksums that a checkpoint lists, or those of a Hugging Face model's files."""
    store = store_for(folder)
    if step is not None:
        names = [name for name in store.children(f"{folder}/checkpoints").folders if name.startswith("step-")]
        listings = (
            store.read(f"{folder}/checkpoints/{name}/files.json") for name in sorted(names) if step_of(name) == step
        )
        return checksum(b"".join(filter(None, listings)))
    names = [name for name in store.children(folder).files if name.endswith(".safetensors") or name == "config.json"]
    return checksum(json.dumps(checksums(folder, names), sort_keys=True).encode())
