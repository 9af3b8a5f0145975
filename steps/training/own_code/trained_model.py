"""Give a finished run's weights the model that they were trained with, and never a block that was edited since."""

from dataclasses import dataclass
from typing import Any

from executor import InputError, versioned
from executor.identity.code import CodeReader
from executor.identity.reach import ReachReader
from executor.identity.values import Values
from executor.process.messages import Setup
from executor.process.user_globals import Collector, Restorer
from executor.records.state import read_state
from infra.errors import require_type
from steps.config.model.settings import ModelConfig, model_from_json
from steps.formats.huggingface.model_families import read_config
from steps.formats.own_model import PYTHON, read_own_model
from steps.formats.run_result import read_result
from steps.training.own_code.stored_blocks import IN_ITS_EXPERIMENT, differs_from_training, load_stored

_TRUST = "--trust-code, or in Python trust_code=True"


@dataclass(frozen=True)
class DeclaredModel:
    """A run's model as its experiment declares it now, for a run whose stored code is missing or is somebody else's."""

    model: ModelConfig

    def __copy__(self) -> "DeclaredModel":
        return DeclaredModel(self.model)

    def __reduce__(self) -> tuple[Any, ...]:
        """Take along the driver's values of the globals that the block reads, as the run's own worker got them."""
        (values := Values()).add(versioned(self.model))
        reach = ReachReader().read(type(self.model), values)
        collector = Collector(reach.places, reach.modules)
        return _SentModel, (collector.setup, collector.dumps(self.model), *self.record())

    def load(self) -> ModelConfig:
        return self.model

    def record(self) -> tuple[dict[str, str], dict[str, str]]:
        """Return the code and the globals that the model reaches, as a step's spec holds them."""
        (values := Values()).add(versioned(self.model))
        return CodeReader().record(type(self.model), values.code), ReachReader().read(type(self.model), values).reads


class _SentModel:
    """A declared model in a worker. Its modules are imported only if it is used. No record shows its content."""

    def __init__(self, setup: Setup, pickled: bytes, code: dict[str, str], reads: dict[str, str]) -> None:
        self._setup = setup
        self._pickled = pickled
        self._record = code, reads

    def load(self) -> ModelConfig:
        return Restorer(self._setup).loads(self._pickled)

    def record(self) -> tuple[dict[str, str], dict[str, str]]:
        return self._record


@dataclass(frozen=True)
class RunModel:
    """What is known of a model before its folder is read. Outside an experiment, that is nothing."""

    stock: ModelConfig | None = None  # The declared model, if it has no block of its own.
    declared: DeclaredModel | None = None  # The declared model, if it has one.
    trust_code: bool = False

    @classmethod
    def of(cls, model: ModelConfig | None, trust_code: bool) -> "RunModel":
        """The caller makes sure that the run of `model` has no drift but what a user accepted."""
        require_type("trust_code", trust_code, bool)
        if isinstance(model, ModelConfig) and model.has_own_block:
            return cls(None, DeclaredModel(model), trust_code)
        return cls(model, None, trust_code)

    @property
    def is_of_step(self) -> bool:
        return bool(self.stock or self.declared)

    def load(self, folder: str) -> ModelConfig:
        """Return the model in a folder. Its stored code runs only if this user's runs wrote it, or if it is trusted."""
        if (result := read_result(folder)) is None:
            return read_config(folder)
        if result.has_own_block:
            return _with_own_block(folder, self.declared, self.trust_code)
        return self.stock or model_from_json(result.model_fields)


def _with_own_block(folder: str, declared: DeclaredModel | None, trust_code: bool) -> ModelConfig:
    file = read_own_model(folder)
    is_trusted = file is not None and (file.is_mine or trust_code)
    if file and is_trusted and file.format > 1 and file.python == PYTHON:
        return load_stored(file, folder)
    # The stored code is missing, incomplete or somebody else's, so the experiment's own code comes first.
    edits = _accepted_edits(declared, folder) if declared else []
    if declared and not edits:
        from steps.core.model.block_digest import block_digest

        model = declared.load()
        if model.has_own_block and not (file and differs_from_training(block_digest(model), file)):
            return model
        edits = ["what it computes"]
    if file and is_trusted:
        return load_stored(file, folder)
    if edits:
        other_remedy = f"; its stored code is not signed with your key, and needs {_TRUST}" if file else ""
        raise InputError(
            f"the block of {folder} has changed since it was trained ({', '.join(edits)}); "
            f"undo the change, or train it again with --force{other_remedy}"
        )
    if file:
        raise InputError(
            f"the model in {folder} has a block of its own, whose code would run on this machine, and that code is "
            f"not signed with your key; if you trust its author, pass {_TRUST}"
        )
    raise InputError(f"the model in {folder} has a block of its own, whose code was not stored; {IN_ITS_EXPERIMENT}")


def _accepted_edits(declared: DeclaredModel, folder: str) -> list[str]:
    """Name the model's code and globals that differ from the run's record, where a user has accepted a difference."""
    if not (state := read_state(folder)) or not state.spec or not state.accepted:
        return []
    specs, edits = [state.spec, *state.accepted], set()
    code, reads = declared.record()
    for now, records in ((code, [spec.code for spec in specs]), (reads, [spec.reads for spec in specs if spec.reads])):
        for name, text in now.items() if records else ():
            trained = records[0].get(name)
            if text != trained and any(record.get(name) != trained for record in records):
                edits.add(name)
    return sorted(edits)
