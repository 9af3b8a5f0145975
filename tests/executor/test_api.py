"""`run_steps`, called from a test as users would call it."""

import dataclasses
import math
import sys
from pathlib import Path

import numpy as np
import pytest

from executor import ExecutorStep, InputError, RunFailed, run_steps, this_output_path, versioned


def returning(name, value, *inputs):
    config = {"value": value, "inputs": inputs, "version": versioned(1), "out": this_output_path("ran")}

    def work(config):
        with open(config["out"], "a") as file:
            file.write("x")
        return 1 / 0 if config["value"] == "fail" else config["value"]

    return ExecutorStep(name, work, config)


def test_json_values_come_back_also_when_cached_and_others_raise(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["kernel", "--no-such-flag"])
    values = {"data": {"é": [1, 2.5, None, True, math.inf]}, "zero": 0, "set": {1}, "keys": {1: 2}}
    steps = [returning(name, value) for name, value in values.items()]
    planned = run_steps(steps, prefix=tmp_path / "out", dry_run=True)
    assert ({each.state for each in planned.values()}, (tmp_path / "out").exists()) == ({"todo"}, False)
    for state in ("done", "cached"):
        results = run_steps(steps, prefix=tmp_path / "out")
        assert [results[step].value for step in steps[:2]] == [values["data"], 0]
        for name, problem in (("set", "a value of type set"), ("keys", "a key of type int")):
            with pytest.raises(InputError, match=problem):
                _ = results[name].value
            assert problem in repr(results[name])
        assert (results["data"].state, results["data"].path) == (state, planned["data"].path)
        assert Path(results["data"], "ran").read_text() == "x"


def test_an_edit_is_drift_until_it_is_forced(tmp_path):
    run_steps(returning("a", 1), prefix=tmp_path)
    with pytest.raises(RunFailed, match=r"(?s)1 → 2.*force_drifted=True.*accept_drifted=True") as caught:
        run_steps([returning("b", 3, returning("a", 2)), returning("other", 4)], prefix=tmp_path)
    stale = caught.value.results
    assert (stale["a"].drift, stale["b"].state, stale["other"].value) == (('["value"]: 1 → 2',), "blocked", 4)
    with pytest.raises(InputError, match="a has drifted"):
        _ = run_steps(returning("a", 2), prefix=tmp_path, dry_run=True)["a"].value
    fresh = run_steps(step := returning("a", 2), prefix=tmp_path, force=[step])["a"]
    assert (fresh.value, fresh.drift, fresh.state) == (2, (), "done")
    assert run_steps(returning("a", 3), prefix=tmp_path, force_drifted=True)["a"].value == 3
    assert run_steps(returning("a", 4), prefix=tmp_path, accept_drifted=True)["a"].value == 3


def test_a_failure_raises_with_the_traceback_and_all_results(tmp_path):
    with pytest.raises(RunFailed, match=r"(?s)bad failed: ZeroDivisionError.*test_api.py.*return 1 / 0") as caught:
        run_steps([returning("after", 1, returning("bad", "fail")), returning("good", 3)], prefix=tmp_path)
    found = {result.name: (result.state, result.value) for result in caught.value.results.values()}
    assert found == {"bad": ("failed", None), "after": ("blocked", None), "good": ("done", 3)}


@pytest.mark.parametrize("options", [{"force": 3}, {"force": "other"}, {"backend": "slurm"}, {"prefix": 7}])
def test_bad_options_raise_and_never_exit(tmp_path, options):
    with pytest.raises(InputError):
        run_steps(returning("a", 1), **{"prefix": tmp_path} | options)


def test_forcing_a_step_spares_another_of_the_same_name(tmp_path):
    steps = [dataclasses.replace(returning("same", np.float32(1.5)), version=version) for version in (1, 2)]
    run_steps(steps, prefix=tmp_path)
    results = run_steps(steps, prefix=tmp_path, force=dataclasses.replace(steps[0]))
    assert [(results[step].state, results[step].value) for step in steps] == [("done", 1.5), ("cached", 1.5)]
