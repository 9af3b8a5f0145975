"""Rebuild the data loader of a stored run, from its record and its checkpoints."""

import contextlib
import os
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from executor.flags import choose_prefix
from executor.identity.local_files import content_digest
from executor.identity.texts import decode, file_text
from executor.records.state import read_state
from executor.step import LocalInput
from infra import InputError
from steps.analysis.stored_config import StoredConfig
from steps.config.branch import Branch
from steps.config.mixture import MegatronPair, Mixture, Portion, Tokens, folder_of
from steps.config.resolved_run import RunData
from steps.config.run_length import Inherited, RunLength, Windowing
from steps.formats.checkpoint_files import read_listing
from steps.formats.run_result import kept_checkpoints, read_result
from steps.formats.tokens.pair_places import read_place
from steps.training.checks.read_inputs import changed_inputs, prefix_of
from steps.training.model_source import is_stored_run
from steps.training.replay import REPLAY

if TYPE_CHECKING:
    from steps.core.batches.reading import TrainingData


class StoredData:
    """A run that `gc` has cleaned up will do too, as long as its tokens are there."""

    def __init__(self, folder: str, prefix: str | os.PathLike | None) -> None:
        """`prefix` is used only if the folder's path does not show where the run's inputs are."""
        state = read_state(folder)
        spec = state and (state.spec or state.removed)
        if not state or not spec or not is_stored_run(spec):
            raise InputError(f"{folder} has no record of a training run; `stepstone ls` lists the steps that there are")
        self.folder = folder
        self._prefix = prefix_of(folder, state) or choose_prefix(prefix)
        self.config = StoredConfig(spec, self._prefix)
        self.steps: int = self.config.rebuilt("steps")
        branch: Branch | None = self.config.rebuilt("branch")
        self.branch = None if branch is None or branch.weights_only else branch

    def trainer_of(self, step: int) -> "StoredData":
        """Return this run, or the ancestor from which it has inherited the step."""
        run = self
        while run.branch and step <= run.branch.step:
            run = StoredData(run.branch.run, self._prefix)
        return run

    def checkpoints(self) -> dict[int, tuple[str, "StoredData"]]:
        """Return the steps whose weights are at hand, each with the folder that has them and the run that made them.

        A branch also has those of its replay, and those that it has inherited from its ancestors.
        """
        found = dict.fromkeys(kept_checkpoints(self.folder), (self.folder, self))
        if branch := self.branch:
            with contextlib.suppress(InputError):  # The parent may have been deleted.
                parent, replay = StoredData(branch.run, self._prefix), f"{self.folder}/{REPLAY}"
                found |= {step: each for step, each in parent.checkpoints().items() if step <= branch.step}
                found |= {branch.step: (replay, parent)} if read_result(replay) else {}
        return dict(sorted(found.items()))

    @cached_property
    def loader(self) -> "TrainingData":
        from steps.core.batches.reading import TrainingData

        part = self.config.rebuilt
        windowing = Windowing(part("model.max_seq_len"), part("overlap"))
        length = RunLength(self.steps, part("batch_size"), part("batch_ramp"), windowing, Inherited())
        loader = TrainingData(RunData(self._mixture(), length, part("seed")))
        if not (branch := self.branch):
            return loader
        if checkpoints := kept_checkpoints(self.folder):
            loader.carry_on(step := max(checkpoints), read_listing(checkpoints[step])["drawn"])
        else:
            parent = StoredData(branch.run, self._prefix)
            loader.carry_on(branch.step, branch.still_read(parent.loader.drawn(branch.step)))
        return loader

    def _mixture(self) -> Mixture:
        mixture: Mixture = self.config.rebuilt("data")
        found = {
            name: replace(each, tokens=self._found(name, each.tokens)) for name, each in mixture.components.items()
        }
        for cache, is_gone in changed_inputs(self.folder, [folder_of(each.tokens) for each in found.values()]):
            fault = (
                "is gone; run its step again" if is_gone else "has since been made anew, with other content; restore it"
            )
            raise InputError(f"the run read the token cache {cache}, which {fault}")
        return replace(mixture, components=found)

    def _found(self, component: str, tokens: Any) -> Tokens:
        if isinstance(tokens, Portion):
            return replace(tokens, tokens=self._found(component, tokens.tokens))
        if not isinstance(tokens, MegatronPair):
            return tokens
        if decode(tokens.bin).kind != "file":
            return tokens
        places = read_place(self.folder, component)
        for part, path in places.items():
            if file_text(content_digest(LocalInput(path))) != getattr(tokens, part):
                raise InputError(f"{path} has changed since {self.folder} read it; restore that file")
        return replace(tokens, **places)
