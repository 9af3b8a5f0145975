"""The rules of docs/development.md that no linter checks."""

import re
import subprocess
import sys
from collections import Counter

import pytest

from tests.support.project import ROOT

PACKAGES = ("executor", "infra", "steps")
MODULES = [path.relative_to(ROOT) for name in PACKAGES for path in (ROOT / name).rglob("*.py")]

# Run each of our modules a second time. The first has loaded the other packages, so only our own patches can show.
FIND_PATCHES = """
import importlib, sys, types

def attributes():
    found = {}
    for name, module in [*sys.modules.items()]:
        if name != "__main__" and name.partition(".")[0] not in PACKAGES and isinstance(module, types.ModuleType):
            for key, value in [*vars(module).items()]:
                if type(value) in (type, types.FunctionType, types.BuiltinFunctionType):
                    found[name, key] = value
                if type(value) is type:
                    found |= {(name, key, member): each for member, each in vars(value).items() if callable(each)}
    return found

for name in NAMES:
    importlib.import_module(name)
before = attributes()
for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
    del sys.modules[name]
for name in NAMES:
    importlib.import_module(name)
after = attributes()
print([key for key in before if after.get(key) is not before[key]])
"""


def patches_by(names, packages, folder):
    program = f"NAMES, PACKAGES = {names}, {packages}\n{FIND_PATCHES}"
    return subprocess.check_output([sys.executable, "-"], input=program, cwd=folder, text=True).strip()


def test_no_folder_has_more_than_16_modules():
    sizes = Counter(str(path.parent) for path in MODULES if path.stem != "__init__")
    assert {folder: size for folder, size in sizes.items() if size > 16} == {}


def test_the_manual_has_the_tree():
    listing = (ROOT / "docs/development.md").read_text().split("```")[1]
    folders, above = set(), []
    for indent, name in re.findall(r"^( *)(\w+)/", listing, re.MULTILINE):
        above[len(indent) // 2 :] = [name]
        folders.add("/".join(above))
    assert folders == {str(path.parent) for path in MODULES} | {"experiments", "infra/clusters"}


@pytest.mark.slow
def test_importing_patches_no_other_package():
    names = [".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in MODULES]
    need_extras = [
        "steps.inference.tasks.harness",
        "steps.core.kernels.flash",
        "steps.core.kernels.experts.grouped_gpu",
    ]
    left_out = ("steps.command.__main__", *need_extras)
    assert patches_by([name for name in names if name not in left_out], PACKAGES, ROOT) == "[]"


def test_a_patch_at_import_is_noticed(tmp_path):
    (tmp_path / "rude.py").write_text("import sys\nsys.excepthook = lambda *_: None")
    assert patches_by(["rude"], ["rude"], tmp_path) == "[('sys', 'excepthook')]"


@pytest.mark.slow
def test_only_an_expected_skip_passes_in_ci(tmp_path):
    (tmp_path / "conftest.py").write_text("from tests.conftest import pytest_addoption, pytest_configure")
    (tmp_path / "test_skips.py").write_text(
        "import pytest\n"
        "def test_expected(): pytest.skip('this needs a GPU')\n"
        "def test_unexpected(): pytest.importorskip('no_such_peer')\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-n1", "--strict-skips", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert "1 failed, 1 skipped" in done.stdout and "::test_unexpected" in done.stdout
