"""What no release may change: paths, the keys of a checkpoint, and the promised signatures and flags."""

import importlib
import inspect
import json
import re
import sys

import pytest

from steps.core.layers import Attention, Block, LatentAttention, Mlp, Moe, Norm
from steps.core.model.parts import Weights
from steps.core.update.optimizer_step import LossScale, TrainState
from tests.support import interface
from tests.support.project import ROOT

PINS = ROOT / "tests/fixtures/pins"

# A checkpoint's keys are made of these attribute names. A class may gain one, but may not lose one.
CHECKPOINT_KEYS = {
    TrainState: "weights optimizer average loss_scale",
    LossScale: "scale good_steps",
    Weights: "embedding embedding_norm blocks final_norm output output_bias positions",
    Block: "attention_norm attention feed_forward_norm feed_forward attention_out_norm feed_forward_out_norm",
    Attention: "query key value out query_bias key_bias value_bias out_bias query_gain key_gain positions",
    LatentAttention: "key_value_down key_value_gain key_value_up out query query_down query_gain query_up",
    Mlp: "gate up down gate_bias up_bias down_bias",
    Moe: "router experts shared balance_bias",
    Norm: "gain bias",
}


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


def test_no_path_has_moved(project):
    command = [sys.executable, PINS / "every_step.py", "--check-paths", PINS / "every_step.paths", "--json"]
    project.launch(command).finish()


def test_no_path_of_a_recipe_has_moved(project):
    command = [sys.executable, "-m", "steps.command", "train", PINS / "recipe.yaml", "--hardware", "cpu"]
    project.launch([*command, "--check-paths", PINS / "recipe.paths", "--json"]).finish()


@pytest.mark.parametrize("cls", CHECKPOINT_KEYS, ids=lambda cls: cls.__name__)
def test_no_key_of_a_checkpoint_is_gone(cls):
    now = getattr(cls, "_fields", None) or cls.__dataclass_fields__
    assert [name for name in CHECKPOINT_KEYS[cls].split() if name not in now] == []


@pytest.mark.parametrize("module", ["executor", "steps", "steps.planner", "steps.core.layers"])
def test_a_module_exports_just_the_promised_names(module):
    promised = [each.name for each in interface.promises() if module in (each.module, each.also_in)]
    assert sorted(importlib.import_module(module).__all__) == sorted(promised), "see docs/api/promised.toml"


def test_every_promised_name_and_member_exists():
    assert {"steps.ModelConfig.steps_for", "executor.Attempt.epoch", "steps.Portion.end"} <= {*interface.signatures()}


def test_the_docstring_of_a_class_lists_only_promised_attributes():
    for promise in interface.promises():
        if promise.is_class and not issubclass(promise.value, dict):
            listed = re.findall(r"^    (\w[\w, ]*): ", inspect.cleandoc(promise.value.__doc__), re.MULTILINE)
            assert {name for each in listed for name in each.split(", ")} <= {*promise.fields, *promise.members}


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
