"""Rebuild the data loader of a stored run, from its record and its checkpoints."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from executor.identity.local_files import content_digest
from executor.identity.texts import decode, file_text
from executor.records.layout import path_of
from executor.records.state import is_as_read, read_state
from executor.step import LocalInput
from infra import InputError
from steps.analysis.stored_config import StoredConfig
from steps.config.branch import Branch
from steps.config.mixture import MegatronPair, Mixture, Portion, Tokens, folder_of
from steps.config.resolved_run import RunData
from steps.config.run_length import Inherited, RunLength, Windowing
from steps.formats.checkpoint_files import read_listing
from steps.formats.run_result import kept_checkpoints
from steps.formats.tokens.pair_places import read_place
from steps.training.model_source import is_stored_run

if TYPE_CHECKING:
    from steps.core.batches.reading import TrainingData


class StoredData:
    """A run that `gc` has cleaned up will do too, as long as its tokens are there."""

    def __init__(self, folder: str) -> None:
        state = read_state(folder)
        spec = state and (state.spec or state.removed)
        if not state or not spec or not is_stored_run(spec):
            raise InputError(f"{folder} has no record of a training run; `stepstone ls` lists the steps that there are")
        self.folder = folder
        self._inputs = spec.inputs
        named = f"/{state.key}" if state.key else folder[folder.rfind(f"/{state.name}-") :]
        self._prefix = folder.removesuffix(named)
        self.config = StoredConfig(spec, self._prefix)
        self.steps: int = self.config.rebuilt("steps")
        branch: Branch | None = self.config.rebuilt("branch")
        self.branch = None if branch is None or branch.weights_only else branch

    def trainer_of(self, step: int) -> "StoredData":
        """Return this run, or the ancestor from which it has inherited the step."""
        run = self
        while run.branch and step <= run.branch.step:
            run = StoredData(run.branch.run)
        return run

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
            loader.carry_on(branch.step, branch.still_read(StoredData(branch.run).loader.drawn(branch.step)))
        return loader

    def _mixture(self) -> Mixture:
        mixture: Mixture = self.config.rebuilt("data")
        found = {
            name: replace(each, tokens=self._found(name, each.tokens)) for name, each in mixture.components.items()
        }
        for key, used in self._inputs.items():
            folder = path_of(self._prefix, key)
            if any(f"{folder_of(each.tokens)}/".startswith(f"{folder}/") for each in found.values()):
                _require_as_read(folder, used)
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


def _require_as_read(cache: str, used: str) -> None:
    if (state := read_state(cache)) and not (state.result and is_as_read(used, state.result.content_id)):
        fault = "has been made anew" if state.result else "is gone"
        raise InputError(f"the token cache {cache} {fault} since the run read it; restore it, or run its step again")
