"""The paths, signatures and flags of each release, as they were recorded from its commit."""

import json
import re
import sys

import pytest

from tests.support import interface
from tests.support.project import ROOT

PINS = ROOT / "tests/fixtures/pins"


def problems_with(pinned, now):
    """Why a call that fitted the pinned parameters would fail or mean something else now."""

    def parsed(parameters):
        return {name: (kind, default) for name, kind, *default in (each.split(" ", 2) for each in parameters)}

    def positional(parameters):
        return [name for name, (kind, _) in parameters.items() if kind.startswith("positional")]

    old, new = parsed(pinned), parsed(now)
    problems = [f"{name} is gone" for name in old if name not in new]
    problems += [
        f"{name} has another default" for name in old if name in new and old[name][1] not in ([], new[name][1])
    ]
    for name, (kind, default) in new.items():
        if name not in old and not default and not kind.startswith("var"):
            problems.append(f"{name} is new and required")
    if positional(new)[: len(positional(old))] != positional(old):
        problems.append("the positions changed")
    return problems


@pytest.fixture(scope="module", params=sorted(PINS.glob("interface-*.json")), ids=lambda path: path.stem)
def pinned(request):
    return json.loads(request.param.read_text())


def test_no_path_has_moved_but_those_of_the_planners_corrected_estimates(project):
    command = [sys.executable, PINS / "every_step.py", "--check-paths", PINS / "every_step.paths", "--json"]
    differences = project.launch(command).finish(1).json["differences"]
    assert {re.search("layouts|micro-batch|$", line)[0] for line in differences} == {"layouts", "micro-batch"}
    assert not any("plans/" in line for line in differences)


def test_no_path_of_a_recipe_has_moved(project):
    command = [sys.executable, "-m", "steps.command", "train", PINS / "recipe.yaml", "--hardware", "cpu"]
    project.launch([*command, "--check-paths", PINS / "recipe.paths", "--json"]).finish()


def test_every_public_name_takes_the_calls_that_it_took(pinned):
    now, names = interface.signatures(), [name for name in pinned if " " not in name]
    assert [name for name in names if name not in now] == []
    found = {name: problems_with(pinned[name], now[name]) for name in names if pinned[name] is not None}
    assert {name: problems for name, problems in found.items() if problems} == {}


def test_every_flag_means_what_it_meant(pinned):
    now = interface.flags()
    for name, old in ((name, about) for name, about in pinned.items() if " " in name):
        assert name in now
        assert (now[name]["values"], now[name]["default"]) == (old["values"], old["default"]), name
        assert now[name]["required"] <= old["required"], name
        assert not now[name]["choices"] or set() < set(old["choices"]) <= set(now[name]["choices"]), name
    new_and_required = [name for name, about in now.items() if about["required"] and name not in pinned]
    assert [name for name in new_and_required if f"{re.split(' (?:-|argument)', name)[0]} --help" in pinned] == []


@pytest.mark.parametrize(
    ("now", "problem"),
    [
        (["a positional_or_keyword"], "b is gone"),
        (["a positional_or_keyword", "b keyword_only 2"], "b has another default"),
        (["a positional_or_keyword", "b keyword_only 1", "c keyword_only"], "c is new and required"),
        (["a keyword_only", "b keyword_only 1"], "the positions changed"),
    ],
)
def test_a_breaking_signature_is_noticed(now, problem):
    assert problems_with(["a positional_or_keyword", "b keyword_only 1"], now) == [problem]
