"""A run's stored code is what it was trained with, holds no secret, and runs only if it is trusted."""

import dataclasses
import importlib
import sys
import textwrap
from pathlib import Path

import cloudpickle
import jax
import jax.numpy as jnp
import pytest

from executor import InputError, versioned
from executor.identity.modules import forget_sources
from executor.identity.reach import ReachReader
from executor.identity.values import Values
from executor.process.pickling import dumps
from executor.records.state import State, StepSpec, update_state
from steps import ModelConfig
from steps.command.entry_point import main
from steps.config.model.settings import architecture_of
from steps.formats.own_model import PYTHON
from steps.formats.run_result import HeldOutText, RunResult, TrainingSize, write_result
from steps.formats.stored_code import StoredCode
from steps.training.own_code.own_fields import as_trained, options_once_ignored
from steps.training.own_code.stored_blocks import prepare_to_store
from steps.training.own_code.trained_model import RunModel

SIZES = {"vocab_size": 32, "hidden_dim": 8, "intermediate_dim": 8, "num_layers": 1, "num_heads": 1, "max_seq_len": 4}
MODEL = """
    from steps import ModelConfig
    class Mine(ModelConfig):
        def declare_block(self):
            from idea.blocks import Scaled
            from steps.core.layers import param
            return Scaled.declare(self, gain=param("gain", embed=self.hidden_dim))
"""
BLOCKS = """
    from __future__ import annotations
    import jax
    from steps.core.layers import Block
    {top}
    class Scaled(Block):
        gain: jax.Array
        def __call__(self, x, context):
            {body}
            return factor * self.gain.mean() * x, None
"""


class Workbench:
    """A user's package, and folders that hold all of a finished run but its weights."""

    def __init__(self, folder):
        self.folder, self._runs = folder, 0

    def write(self, top="", body="from .numbers import FACTOR as factor", numbers="FACTOR = 1.5"):
        """Write the package, and import it afresh."""
        self.forget()
        (self.folder / "idea").mkdir(exist_ok=True)
        blocks = textwrap.dedent(BLOCKS).format(top=textwrap.dedent(top), body=body)
        for name, text in {"__init__": "", "model": MODEL, "blocks": blocks, "numbers": numbers}.items():
            (self.folder / f"idea/{name}.py").write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        return importlib.import_module("idea.model").Mine(**SIZES)

    def forget(self):
        forget_sources()
        for name in [name for name in sys.modules if name.partition(".")[0] == "idea"]:
            del sys.modules[name]

    def finish(self, model):
        self._runs += 1
        prepare_to_store(model)(folder := str(self.folder / f"run-{self._runs}"))
        size = TrainingSize(model.parameters, 1, 1, 1, model.flops_per_token)
        settings, held_out = dataclasses.asdict(model), HeldOutText({}, None, 4, 0)
        write_result(RunResult(folder, "success", 1, {}, size, 0, held_out, None, ["step-1-epoch-1"], settings, True))
        return folder


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield (bench := Workbench(tmp_path))
    bench.forget()


def factor_of(model):
    block = jax.tree.map(lambda declared: jnp.ones(declared.shape), model.declare_block())
    return float(block(jnp.ones(8), None)[0][0])


def become_somebody_else(monkeypatch):
    monkeypatch.setenv("STEPSTONE_SIGNING_KEY", "the key of a colleague")


PYTREE = """
    import dataclasses
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Pair:
        value: float
    from idea.numbers import FACTOR
"""
WRAPPED = """
    import functools, threading
    from . import numbers
    LOCK = threading.Lock()
    @functools.cache
    def look_up():
        with LOCK:
            return numbers.FACTOR
    @jax.custom_jvp
    def same(x):
        return x
    same.defjvp(lambda values, tangents: (values[0], tangents[0]))
"""
OWN_CONSTRUCTOR = """
    import equinox
    from idea.numbers import FACTOR
    class Part(equinox.Module):
        value: float = equinox.field(static=True)
        def __init__(self):
            self.value = FACTOR
"""
WAYS = {
    "relative import in a method": ("", "from .numbers import FACTOR as factor"),
    "module as a global": ("import idea.numbers", "factor = idea.numbers.FACTOR"),
    "computed names": ("import importlib", "factor = getattr(importlib.import_module('idea.numbers'), 'fac'.upper() + 'TOR')"),
    "globals()": ("def chosen():\n    import idea.numbers as n\n    return n.FACTOR", "factor = globals()['chosen']()"),
    "registered pytree": (PYTREE, "factor = jax.tree.leaves(Pair(FACTOR))[0]"),
    "wrapped functions": (WRAPPED, "factor = same(look_up())"),
    "own constructor": (OWN_CONSTRUCTOR, "factor = jax.tree.map(lambda leaf: 0, Part()).value"),
}  # fmt: skip


@pytest.mark.parametrize(("top", "body"), WAYS.values(), ids=WAYS)
def test_two_versions_of_a_module_load_beside_a_third(bench, top, body):
    first = bench.finish(bench.write(top, body))
    second = bench.finish(bench.write(top, body, numbers="FACTOR = 2.5"))
    live = bench.write(top, body, numbers="FACTOR = 3.5")
    assert factor_of(live) == 3.5
    assert [*map(factor_of, (RunModel().load(first), RunModel().load(second), live))] == [1.5, 2.5, 3.5]


def test_storing_and_loading_leave_the_live_classes_and_modules_alone(bench):
    folder = bench.finish(live := bench.write("SCALE = 1.5", "factor = SCALE"))
    (blocks := sys.modules["idea.blocks"]).SCALE = 4.0
    methods = dict(vars(blocks.Scaled))
    assert (factor_of(RunModel().load(folder)), factor_of(live)) == (1.5, 4.0)
    assert (vars(blocks.Scaled), sys.modules["idea.blocks"], type(blocks)) == (methods, blocks, type(sys))
    assert not cloudpickle.list_registry_pickle_by_value()


def test_a_block_that_reads_a_changed_variable_is_refused(bench, monkeypatch):
    monkeypatch.setenv("FACTOR", "1.5")
    folder = bench.finish(bench.write("from os import environ", "factor = float(environ['FACTOR'])"))
    assert b"FACTOR=" not in (stored := Path(folder, "own_model.pickle").read_bytes()) and b"XDG_" not in stored
    monkeypatch.setenv("FACTOR", "2.5")
    with pytest.raises(InputError, match="does not compute what it did in training"):
        RunModel().load(folder)


@pytest.mark.parametrize(
    ("top", "body", "message"),
    [
        ("ONES = (1.0 for _ in range(99))", "factor = next(ONES)", "cannot pickle 'generator'"),
        ("import sys, idea.numbers", "factor = sys.modules['idea.numbers'].FACTOR", "KeyError"),
        ("import random", "factor = random.random()", "computes something else"),
    ],
)
def test_a_block_that_cannot_be_kept_is_refused(bench, top, body, message):
    with pytest.raises(InputError, match=message):
        prepare_to_store(bench.write(top, body))


def test_no_secret_is_stored(bench, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "x0environment1x2y3z4a5b6c7")
    top = """
        import os, types, typing
        class Pair(typing.NamedTuple):
            password: str
            factor: float
        class Login(typing.NamedTuple):
            password: str
        SETTINGS = types.SimpleNamespace(
            pair=Pair('named-in-a-pair', 1.5), anything=os.environ["SERVICE_TOKEN"], notes=[b"use hf_knownform0123456789abcd"],
            more={"api_key": "named-in-a-dict"}, login=Login("named-in-a-tuple"),
        )
        def report(password="named-as-a-default"):
            return dict(client_secret="named-in-the-code", url="https://me:inside-a-url@example.invalid")
    """
    folder = bench.finish(bench.write(top, "factor = report and SETTINGS.pair.factor"))
    stored = Path(folder, "own_model.pickle").read_bytes()
    assert [each for each in (b"environment1", b"knownform", b"named-", b"inside-a-url") if each in stored] == []
    assert factor_of(RunModel().load(folder)) == 1.5


def test_code_that_this_user_did_not_sign_runs_only_if_trusted(bench, monkeypatch):
    mine = bench.finish(bench.write())
    become_somebody_else(monkeypatch)
    theirs = bench.finish(bench.write(numbers="FACTOR = 2.5"))
    monkeypatch.delenv("STEPSTONE_SIGNING_KEY")
    with pytest.raises(InputError, match="--trust-code"):
        RunModel().load(theirs)
    assert factor_of(RunModel(trust_code=True).load(theirs)) == 2.5
    my_lines, their_lines = (Path(each, "own_model.pickle").read_bytes().split(b"\n", 2) for each in (mine, theirs))
    Path(mine, "own_model.pickle").write_bytes(b"\n".join([*my_lines[:2], their_lines[2]]))
    with pytest.raises(InputError, match="--trust-code"):
        RunModel().load(mine)


def test_a_colleagues_run_takes_the_declared_block_only_if_that_is_the_same(bench, monkeypatch):
    folder = bench.finish(live := bench.write())
    become_somebody_else(monkeypatch)
    assert RunModel.of(live, False).load(folder) is live
    with pytest.raises(InputError, match="has changed since it was trained"):
        RunModel.of(bench.write(numbers="FACTOR = 2.5"), False).load(folder)


def test_a_plan_needs_none_of_the_code(bench, capsys):
    folder = bench.finish(live := bench.write())
    Path(folder, "own_model.pickle").write_bytes(f"format 1, Python {PYTHON}\nno pickle".encode())
    assert not main(["plan", "--model", folder, "--hardware", "H100", "--devices", "1", "--global-batch", "1"])
    assert f"for {live.parameters:,} parameters" in capsys.readouterr().out


def test_format_1_opens_only_with_modules_that_are_known_to_be_the_same(bench):
    def as_format_1(model):
        cloudpickle.register_pickle_by_value(module := sys.modules["idea.model"])
        pickled = dumps(model)
        cloudpickle.unregister_pickle_by_value(module)
        Path(folder, "own_model.pickle").write_bytes(f"format 1, Python {PYTHON}\n".encode() + pickled)

    folder = bench.finish(live := bench.write())
    as_format_1(live)
    with pytest.raises(InputError, match=r"imports idea\.blocks, which was not stored"):
        RunModel(trust_code=True).load(folder)
    assert RunModel.of(live, False).load(folder) is live

    (values := Values()).add(versioned(live := bench.write()))
    spec = StepSpec(1, {}, {}, {}, {}, {}, reads=ReachReader().read(type(live), values).reads)
    update_state(folder, lambda _: State("run", "", spec=spec))
    assert factor_of(RunModel(trust_code=True).load(folder)) == 1.5
    bench.write(numbers="FACTOR = 2.5")
    with pytest.raises(InputError, match="not known to be the same"):
        RunModel(trust_code=True).load(folder)

    Path(folder, "own_model.pickle").write_bytes(f"format 3, Python {PYTHON}\n".encode())
    with pytest.raises(InputError, match="upgrade Stepstone"):
        RunModel(trust_code=True).load(folder)


def test_the_figures_of_one_model_follow_its_globals(bench):
    model = bench.write("from . import numbers", "factor = (x @ x.mT).sum() if numbers.FACTOR['costly'] else 1", "FACTOR = {'costly': False}")  # fmt: skip
    cheap = model.flops_per_token
    sys.modules["idea.numbers"].FACTOR["costly"] = True
    assert model.flops_per_token == cheap + 2 * 4 * 8
    sys.modules["idea.numbers"].FACTOR = {"costly": False}
    assert model.flops_per_token == cheap


@pytest.mark.parametrize(("module", "window"), [("__main__", None), ("idea.model", 2)])
def test_a_dataclass_keeps_its_options_in_a_worker_and_an_earlier_run_loads_as_it_was_trained(module, window):
    cls = dataclasses.make_dataclass("Mine", [("extra", int, 1)], bases=(ModelConfig,), frozen=True, kw_only=True)
    cls.__module__ = module
    sent = StoredCode(dumps(cls(**SIZES, sliding_window=2)), lambda name: False).load()
    sent.check_config()
    assert sent.at_layer(0).sliding_window == 2
    assert list(options_once_ignored(sent)) == ([] if window else ["sliding_window"])
    assert architecture_of(as_trained(sent)).window == (window or 0)
