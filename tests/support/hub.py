"""Published models from the Hugging Face hub."""

import contextlib

import pytest

from tests.support.skips import NO_SMOLLM2


@contextlib.contextmanager
def skipping_without_hub(model):
    """Skip if the download fails. The only such skip that CI accepts is a refusal of SmolLM2, which a mirror may lack."""
    try:
        yield
    except OSError as error:
        is_withheld = "SmolLM2" in model and _status_of(error) in (403, 404)
        pytest.skip(NO_SMOLLM2 if is_withheld else f"the hub cannot be reached: {error}")


def _status_of(error):
    while error and getattr(error, "response", None) is None:
        error = error.__cause__ or error.__context__
    return error and error.response.status_code
