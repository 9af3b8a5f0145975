"""Store the code of a user's own blocks with a run, and load it again."""

import functools
from collections.abc import Callable

from executor import InputError
from steps.config.model.settings import ModelConfig
from steps.formats.own_model import PYTHON, OwnModelFile, write_own_model
from steps.formats.stored_code import ModuleNotStored, StoredCode
from steps.training.own_code.code_pickling import pickle_with_code, users_modules_hidden
from steps.training.own_code.first_format import completed
from steps.training.own_code.measuring import mark_as_stored, stock_source

IN_ITS_EXPERIMENT = "give its step to evaluate_step, task_step, export_step or load_model in its experiment"


def prepare_to_store(model: ModelConfig) -> Callable[[str], None]:
    """Pickle a model, and check that the copy computes the same. Return a function that writes it to a run's folder."""
    from steps.core.model.block_digest import block_digest

    digest = block_digest(model)  # A mistake in the block itself shows here, with its traceback.
    try:
        pickled, packages = pickle_with_code(model, lambda: block_digest(model))
        with users_modules_hidden():
            is_same = block_digest(_unpickled(pickled, packages)) == digest
        problem = None if is_same else "a stored copy of it computes something else"
    except Exception as error:  # This runs the user's code.
        problem = f"it cannot be stored ({type(error).__name__}: {error})"
    if problem:
        raise InputError(
            f"a run keeps the code of its block, {type(model).__name__}, but {problem}; let the block use only "
            "modules that it imports, and values that can be pickled, are no secrets and are the same at each call"
        )
    return functools.partial(write_own_model, pickled=pickled, packages=packages, traces={_software(): digest})


def load_stored(file: OwnModelFile, folder: str) -> ModelConfig:
    """Run a folder's code, and return its model. The caller has decided that the code is trusted."""
    from steps.core.model.block_digest import block_digest

    if file.python != PYTHON:
        raise InputError(
            f"the block in {folder} was stored by Python {file.python}, and this is {PYTHON}; "
            f"use that Python, or {IN_ITS_EXPERIMENT}"
        )
    try:
        pickled, packages = (file.pickled, file.packages) if file.format > 1 else completed(file.pickled, folder)
        model = _unpickled(pickled, packages)
        mark_as_stored(model)
        digest = block_digest(model)
    except ModuleNotStored as error:
        raise InputError(
            f"the block in {folder} imports {error.name}, which was not stored with the run and is not known to be "
            f"the same; {IN_ITS_EXPERIMENT}, or train it again with --force"
        ) from None
    except Exception as error:  # This runs the user's code.
        raise InputError(
            f"the block in {folder} cannot be loaded ({type(error).__name__}: {error}); "
            f"restore the packages, files and variables that it was trained with, or {IN_ITS_EXPERIMENT}"
        ) from None
    if differs_from_training(digest, file):
        raise InputError(
            f"the block in {folder} does not compute what it did in training, so something that it reads has changed; "
            "restore the environment variables, files and packages that it was trained with"
        )
    return model


def differs_from_training(digest: str, file: OwnModelFile) -> bool:
    """Whether a digest of a block is known to differ. Digests compare only if the same software made them."""
    return file.traces.get(_software(), digest) != digest


def _unpickled(pickled: bytes, packages: list[str]) -> ModelConfig:
    return StoredCode(pickled, lambda module: module.partition(".")[0] in packages).load_with_modules()


def _software() -> str:
    import jax

    return f"jax {jax.__version__} on {jax.default_backend()}, Stepstone {stock_source()[:16]}"
