"""A user's block has faults in one layer. They are named, shown and gone round."""

import re
import sys
from pathlib import Path

import pytest

from steps import load_runs
from tests.support.project import Project, output, wait_until
from tests.support.training import counting_mixture

pytestmark = pytest.mark.slow

EXPERIMENT = """
from steps import *
from tests.support.own_models import FaultyModel
from tests.support.training import DENSE, tiny_config

model = FaultyModel(**vars(replace(DENSE, num_layers=5)), layer=2, loud_at=30, steep_at=45, nan_at=60, nan_gradient_at=0)
data = Mixture(components={"counting": Component(tokens=os.path.abspath("train"))})
settings = {"layer_statistics": 10, "profile_steps": (2, 3), "checkpoints": CheckpointConfig(every_steps=8, keep_last=1)}
optimizer = AdamConfig(learning_rate=2e-3, warmup=2)
run = train_step("faulty", tiny_config(model, data, steps=70, optimizer=optimizer, trainer=settings))
executor_main([run])
"""


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """Its first attempt is killed while it compiles."""
    with Project(tmp_path_factory.mktemp("faulty")) as project:
        counting_mixture(project.folder)
        project.write(EXPERIMENT)
        first = project.start()
        first.until("compiling")
        wait_until(lambda: "compiling" in str(project.stepstone("ls").json["steps"][0]["progress"]))
        first.kill_everything()
        yield project, project.run()


def test_each_fault_is_named_by_step_and_layer(faulty):
    project, run = faulty
    lines = output(run["faulty"], "summary.txt").splitlines()
    assert re.match(r"spike at step 30: the loss jumped .* first in the output of layer 2 \(", lines[1])
    assert re.match(r"spike at step 45: the gradient's norm jumped .* first in the gradient of layer 2 \(", lines[2])
    assert lines[3] == "diverged at step 60: the loss was not finite, first in the output of layer 2"
    listing = project.launch([sys.executable, "-m", "steps.command", "ls"]).finish()._out.read_text()
    assert "2 spikes, the first at step 30 in layer 2; diverged at step 60 in layer 2" in listing
    (stored,) = load_runs(project.prefix)
    assert [int(name[5:12]) for name in stored.result["checkpoints"]] == [2, 24, 40, 56]
    assert [row["step"] for row in stored.metrics if "layer/4/output_rms" in row] == [1, 10, 20, 30, 40, 45, 50, 60]


def test_the_time_adds_up_and_the_profile_is_no_input(faulty):
    project, run = faulty
    shown = project.stepstone("show", "faulty").json
    seconds, (killed, last) = shown["seconds"], (attempt["seconds"] for attempt in shown["attempts"])
    assert seconds["lost to preemption"] == killed > 0
    assert sum(seconds.values()) < killed + last
    assert all(seconds[name] > 0 for name in ("start-up", "compiling", "steps", "checkpoints", "profiling"))
    assert list(Path(run["faulty"]["output_path"]).glob("profile/**/*.xplane.pb"))
    assert project.plan("--strict").states == {"faulty": "cached"}


def test_the_page_opens_on_them_also_on_a_phone(faulty, browser):
    def check(height):
        browser.open(faulty[1].json["report"])
        assert browser.texts("#spikes p") == output(faulty[1]["faulty"], "summary.txt").splitlines()[1:4]
        assert browser.run("document.querySelector('#spikes').getBoundingClientRect().bottom") < height
        assert browser.run("document.documentElement.scrollWidth <= innerWidth")
        assert browser.run("document.querySelector('[data-chart=training]').layout.shapes.map((each) => each.x0)") == [
            30,
            45,
            60,
        ]
        assert len(browser.texts("[data-chart=training] .shapelayer path")) == 3
        assert (
            browser.run("document.querySelector('[data-chart=layers] .hm image').getBoundingClientRect().width") > 150
        )
        colours, broken, spikes = browser.plotted("layers")
        assert (colours["y"], broken["y"]) == (["embedding", *"01234"], [*"234"])
        assert (spikes["x"], spikes["y"]) == (["30", "45", "60"], ["2"] * 3)
        browser.assert_quiet()

    check(900)
    with browser.as_phone():
        check(844)


def test_the_line_in_the_summary_goes_round_them(faulty):
    project, run = faulty
    line = re.search("without those batches: (.*)", run.text)[1]
    project.edit("[run]", f"[{line}]")
    around = project.run()
    assert around["faulty-skip"]["outcome"] == "success" and "first repeats the steps 25 to 29" in around.text
    parent, branch = load_runs(project.prefix)
    assert branch.spikes == [] and len(branch.metrics) == 67
    assert [row["train/loss"] for row in branch.metrics[:29]] == [row["train/loss"] for row in parent.metrics[:29]]
    assert [step["checked_by_size_only"] for step in project.stepstone("verify").json["steps"]] == [0, 0]
