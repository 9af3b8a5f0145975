"""A run that did not train has not succeeded."""

import json
import math
from dataclasses import replace

import pytest

from steps.core.loop.tallies import Tallies
from steps.formats.run_result import require_result
from steps.training.config import update_rule_of
from tests.support.training import Runner, tiny_config


@pytest.mark.parametrize(
    ("scale", "norms", "reason"),
    [
        (1024.0, [math.inf] * 4 + [1] * 36, None),
        (1024.0, [math.nan, 1, 1, 1] * 10, "of its 40 steps"),
        ("dynamic", [math.inf] * 16 + [1] * 24, None),
        ("dynamic", [math.inf] * 6 + [1] * 4, "at most 5"),
        ("dynamic", [1] * 900 + [math.inf] * 51, "in a row"),
        (None, [0] * 5, "other than zero"),
        (None, [1] + [0] * 99, None),
    ],
)
def test_which_runs_count_as_trained(scale, norms, reason):
    tallies = Tallies()
    for norm in norms:
        tallies.add_step(norm, "a CPU", is_skipped=not math.isfinite(norm), has_signal=True)
    found = tallies.why_untrained(update_rule_of(tiny_config(steps=len(norms), trainer={"loss_scale": scale})))
    assert reason in found if reason else found is None


@pytest.mark.slow
def test_skips_are_counted_across_a_resume_and_in_an_earlier_releases_result(mixture, tmp_path, capsys):
    config = tiny_config(data=mixture, steps=60, mp="float16", trainer={"loss_scale": 2.0**40})
    runner = Runner(replace(config, model=replace(config.model, num_layers=1)), tmp_path)
    assert (runner.run(stop_after=1), runner.run()) == ("stopped", "diverged")
    assert runner.result["step"] == runner.result["optim/skipped_steps"] == 7
    assert "lower loss_scale" in capsys.readouterr().out

    earlier = runner.result | {"outcome": "success"}
    del earlier["optim/skipped_steps"]
    (tmp_path / "result.json").write_text(json.dumps(earlier))
    assert require_result(str(tmp_path)).outcome == "diverged"
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "grad/norm": 1.0}\n')
    assert require_result(str(tmp_path)).outcome == "success"
