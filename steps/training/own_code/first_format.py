"""Complete a stored model of format 1, which lacks the modules that its methods import, from the user's files."""

import os
import sys

from executor import versioned
from executor.identity.modules import forget_sources
from executor.identity.reach import ReachReader
from executor.identity.values import Values
from executor.records.state import read_outcome
from steps.config.model.settings import ModelConfig
from steps.formats.stored_code import ModuleNotStored, StoredCode
from steps.training.own_code.code_pickling import is_in_project, pickle_with_code, users_modules
from steps.training.own_code.own_fields import as_trained


def completed(pickled: bytes, folder: str) -> tuple[bytes, list[str]]:
    """Return the pickle and the packages of format 2. The files must be what the run's record says that they were."""
    from steps.core.model.block_digest import block_digest

    live = users_modules()  # These may be of another version than the files are.
    for name in live:
        del sys.modules[name]
    sys.path.append(os.getcwd())
    forget_sources()
    try:
        stored_only = as_trained(StoredCode(pickled, is_in_project).load())
        try:
            block_digest(stored_only)
        except ModuleNotStored:
            if not _files_match_record(StoredCode(pickled, is_in_project).load(), folder):
                raise
        model = as_trained(StoredCode(pickled, lambda module: False).load())
        block_digest(model)
        return pickle_with_code(model, lambda: block_digest(model))
    finally:
        for name in users_modules():
            del sys.modules[name]
        sys.modules.update(live)
        sys.path.pop()
        forget_sources()


def _files_match_record(model: ModelConfig, folder: str) -> bool:
    state = read_outcome(folder)
    recorded = (state and state.spec and state.spec.reads) or {}
    (values := Values()).add(versioned(model))
    reach = ReachReader().read(type(model), values)
    # No module of the user's is imported now, so any live function is one from the pickle.
    from_files = {name: text for name, text in reach.reads.items() if not text.startswith("<function")}
    return bool(recorded) and not reach.untracked and from_files.items() <= recorded.items()
