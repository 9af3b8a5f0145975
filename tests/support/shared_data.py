"""Published reference data, which is kept beside the checkout."""

import pytest

from tests.support.project import ROOT
from tests.support.skips import NO_SHARED_DATA


def shared_file(name):
    if not (folder := ROOT.parent / "shared/data").is_dir():
        pytest.skip(NO_SHARED_DATA)
    return folder / name
