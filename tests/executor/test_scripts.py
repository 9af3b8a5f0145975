"""What importing Stepstone does to a program, and how a script ends on a mistake in its declarations."""

import sys
from pathlib import Path

import pytest

DECLARES_BADLY = """\
from executor import local_input


def declare():
    return local_input("")


declare()
"""

# It first imports all else that the package will load, so that any difference is the work of the package.
COMPARES_AN_IMPORT = """\
import gc, importlib, json, logging, os, signal, subprocess, sys, warnings

package = sys.argv[1]
listing = f"import sys, {package}; print(*sys.modules)"
for name in subprocess.check_output([sys.executable, "-c", listing], text=True).split():
    if name.partition(".")[0] not in ("executor", "infra", "steps"):
        importlib.import_module(name)


def attributes():
    owners = dict(sys.modules)
    for name, module in sys.modules.items():
        owners |= {f"{name}.{key}": value for key, value in vars(module).items() if isinstance(value, type)}
    return {f"{name}.{key}": value for name, owner in owners.items() for key, value in vars(owner).items()}


def settings():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    lists = sys.path, sys.meta_path, sys.path_hooks, warnings.filters, logging.root.handlers
    return [dict(os.environ), type(os.environ), handlers, gc.isenabled(), gc.get_threshold(), *map(list, lists)]


def changes():
    before, settings_before = attributes(), settings()
    importlib.import_module(package)
    after = attributes()
    replaced = [name for name, value in before.items() if after.get(name) is not value]
    return replaced + ["a setting"] * (settings() != settings_before)


print(json.dumps({"changes": changes()}))
"""


@pytest.mark.parametrize("package", ["executor", "steps"])
def test_an_import_changes_nothing_outside_stepstone(project, package):
    (project.folder / "compare.py").write_text(COMPARES_AN_IMPORT)
    assert project.launch([sys.executable, "compare.py", package]).finish().json == {"changes": []}


@pytest.mark.parametrize("script", [["declares.py"], ["-m", "declares"]])
def test_a_bad_declaration_ends_a_script_with_one_line(project, script):
    (project.folder / "declares.py").write_text(DECLARES_BADLY)
    (line,) = project.launch([sys.executable, *script]).finish(2).text.splitlines()
    assert line.startswith("error: ")
    assert line.endswith("declares.py, line 8: local_input takes the path of a file or folder, not ''")
    report = project.launch([sys.executable, *script, "--json"]).finish(2).json
    assert report == {"steps": [], "error": line.removeprefix("error: ")}


def test_another_error_keeps_its_traceback_after_a_bad_declaration_was_caught(project):
    source = DECLARES_BADLY.replace("\ndeclare()", "\ntry:\n    declare()\nexcept ValueError:\n    1 / 0")
    (project.folder / "declares.py").write_text(source)
    text = project.launch([sys.executable, "declares.py"]).finish(1).text
    assert "Traceback" in text
    assert "ZeroDivisionError" in text


@pytest.mark.parametrize("flag", ["--compile", "--debug", "--unfold", "--prefix", "--dry_run"])
def test_an_experiment_cannot_add_one_of_stepstones_flags(project, flag):
    project.write(f"executor_main([], options=lambda parser: parser.add_argument({flag!r}))")
    error = project.run(status=2).json["error"]
    assert error == f"the experiment adds the flag {flag}, which is one of Stepstone's own; rename it"


def test_a_class_inside_a_step_reads_the_scripts_globals(project):
    project.write("""
        from fractions import Fraction
        SIZE = 3
        def make(config):
            class Inner:
                SIZE: Fraction = SIZE + 1
            write(config, "value", str(Inner.SIZE))
        executor_main([step("a", fn=make)])
    """)
    assert Path(project.run()["a"]["output_path"], "value").read_text() == "4"
