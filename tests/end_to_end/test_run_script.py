"""`./run` on a small stand-in for the checkout, whose packages are wheels in a folder."""

import os
import runpy
import shutil
import subprocess
import sys
import zipfile

import pytest
from uv import find_uv_bin

from tests.support.project import ROOT

PROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]

[project]
name = "stepstone"
version = "1"
dependencies = ["base", "ray[default]"]

[project.optional-dependencies]
s3 = ["s3fs"]
dev = ["stepstone[s3]", "ruff"]
"""
BACKEND = """
import shutil

def build_editable(folder, *_, **__):
    shutil.copy("stepstone-1-py3-none-any.whl", folder)
    return "stepstone-1-py3-none-any.whl"
"""


def write_wheel(folder, name, files, version=1):
    about = f"{name}-{version}.dist-info"
    files = files | {
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nProvides-Extra: default\n",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{about}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{about}/RECORD"])
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = 0o100755 << 16
            wheel.writestr(entry, text)


class Checkout:
    def __init__(self, folder):
        self.folder, self.wheels = folder / "my checkout", folder / "wheels"
        (self.folder / "experiments").mkdir(parents=True)
        self.wheels.mkdir()
        shutil.copy(ROOT / "run", self.folder)
        (self.folder / "pyproject.toml").write_text(PROJECT)
        (self.folder / "backend.py").write_text(BACKEND)
        (self.folder / "requirements.txt").write_text("base==1\n")
        (self.folder / "experiments/main.py").write_text("import base; print('base', base.VERSION)")
        entry_points = "[console_scripts]\nstepstone = command:main\n"
        command = "import sys\ndef main(): import ray; print('command', *sys.argv[1:])"
        write_wheel(
            self.folder, "stepstone", {"command.py": command, "stepstone-1.dist-info/entry_points.txt": entry_points}
        )
        for version in (1, 2):
            write_wheel(self.wheels, "base", {"base.py": f"VERSION = {version}"}, version)
        for name in ("ray", "s3fs"):
            write_wheel(self.wheels, name, {f"{name}.py": ""})
        write_wheel(self.wheels, "ruff", {"ruff.py": "print('two faults'); raise SystemExit(3)"})

    def offer_uv(self):
        write_wheel(self.wheels, "uv", {"uv-1.data/scripts/uv": f'#!/bin/sh\nexec "{find_uv_bin()}" "$@"\n'})

    def run(self, *arguments, program=(sys.executable, "run")):
        env = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "UV_"))}
        env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self.wheels)}
        return subprocess.run([*program, *arguments], cwd=self.folder, env=env, capture_output=True, text=True)

    def installed(self):
        folder = next(self.folder.glob(".venv/lib/*/site-packages"))
        return {name for name in ("base", "ray", "ruff", "s3fs") if (folder / f"{name}.py").exists()}


@pytest.mark.parametrize(
    ("command", "extras"),
    [
        ("-m experiments.exp4021 --ladder", ""),
        ("-W error -mexperiments.exp4021", ""),
        ("-m experiments.exp4021 --backend ray --prefix s3://team/outputs", "ray s3"),
        ("-m experiments.exp4021 --scale=full", "wandb"),
        (".venv/libexec/stepstone slurm -- python -m experiments.exp4021", "ray"),
        ("mine.py -m pytest", "ray"),
        ("-m pytest", "dev ray"),
    ],
)
def test_what_a_command_needs(command, extras):
    assert runpy.run_path(str(ROOT / "run"))["extras_for"](command.split()) == set(extras.split())


@pytest.mark.slow
def test_each_command_gets_what_it_needs_and_then_runs(tmp_path):
    checkout = Checkout(tmp_path)
    checkout.offer_uv()
    first = checkout.run("-m", "experiments.main")
    assert (first.stdout, first.stderr) == ("base 1\n", "Setting up .venv; this is done once.\n")
    assert checkout.installed() == {"base"}
    again = checkout.run("-m", "experiments.main")
    assert (again.stdout, again.stderr) == ("base 1\n", "")

    assert checkout.run("ls", program=[".venv/bin/stepstone"]).stdout == "command ls\n"
    assert checkout.run("--with", "s3").returncode == 0
    assert checkout.installed() == {"base", "ray", "s3fs"}
    for _ in ("while it installs", "once it is installed"):
        linted = checkout.run("-m", "ruff")
        assert (linted.returncode, linted.stdout) == (3, "two faults\n")

    (checkout.folder / "requirements.txt").write_text("base==2\n")
    assert checkout.run("-m", "experiments.main").stdout == "base 2\n"
    assert checkout.installed() == {"base", "ray", "ruff", "s3fs"}
    unknown = checkout.run("--with", "s4", "-m", "ruff")
    assert (unknown.returncode, unknown.stdout) == (1, "")
    assert "There is no extra 's4'" in unknown.stderr


@pytest.mark.slow
def test_a_failed_setup_runs_nothing_and_pip_can_finish_it(tmp_path):
    checkout = Checkout(tmp_path)
    (checkout.folder / "requirements.txt").write_text("base==3\n")
    failed = checkout.run("-m", "experiments.main")
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "Setting up .venv did not finish" in failed.stderr

    write_wheel(checkout.wheels, "base", {"base.py": "VERSION = 3"}, 3)
    finished = checkout.run("-m", "experiments.main")
    assert finished.stdout == "base 3\n"
    assert "tries pip" in finished.stderr
