"""The report, in Chromium, for steps that leave what training would."""

import json
import random
from pathlib import Path

import pytest

from executor.records.runs import read_runs
from steps import load_runs
from steps.report.content import gather
from steps.report.curves import thin
from tests.support.project import Project

HOSTILE = "</script><img src=//127.0.0.1:9/x onerror=alert(1)><b>${data} %{x}"
EXPERIMENT = (
    f"HOSTILE = {HOSTILE!r}"
    + """
import json

@dataclass(frozen=True)
class Run(IdentityConfig):
    rate: float
    remark: str
    rows: int = int(os.environ.get("ROWS", 50))
    out: str = runtime_field(default=this_output_path())

    def describe_work(self):
        return {"training": {"steps": self.rows, "tokens": 10 * self.rows, "flops": 700 * self.rows, "parameters": 9}}

def train(config):
    row = '{"step": %d, "train/loss": %f, "optim/learning_rate": 0.1, "throughput/tokens_per_second": 5.0%s}\\n'
    with open_file(f"{config.out}/metrics.jsonl", "w") as file:
        for n in range(1, config.rows + 1):
            held_out = f', "eval/loss": {config.rate}' * (n % (config.rows // 5) == 0)
            file.write(row % (n, 99 if n == 33 else 1 / n, held_out))
    if config.rate == 4 and current_attempt().epoch == 1:
        current_attempt().commit(20)
        raise Preempted
    begin({"name": f"rate{config.rate}"})

def draw(config):
    write(config, "summary.txt", HOSTILE)
    write(config, "a.plotly.json", json.dumps({"data": [{"x": [1, 2], "y": [3, 4]}]}))
    write(config, "b.plotly.json", HOSTILE)
    write(config, "c.svg", '<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"><script>alert(1)</script></svg>')

def fail(config):
    raise RuntimeError(HOSTILE)

runs = [ExecutorStep(f"runs/{rate}", train, Run(rate, HOSTILE * (rate == 2)), HOSTILE) for rate in (1, 2, 4, 8)]
steps = [step("figures", *runs, fn=draw), step("broken", fn=fail)]
for n in range(int(os.environ.get("MORE", 0))):
    steps.append(step(f"more/{n}", steps[1 + n // 2]))
executor_main(steps, HOSTILE)
"""
)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("large")) as project:
        project.write(EXPERIMENT)
        run = project.run(status=1, ROWS="250000", MORE="994")
        (project.folder / "experiment.py").unlink()
        yield project, run


@pytest.fixture
def page(browser, large):
    browser.open(large[1].json["report"])
    yield browser
    browser.assert_quiet()


@pytest.mark.slow
def test_a_thousand_steps_and_a_million_rows_are_thinned_and_drawn(page, large):
    assert f"Report: {large[1].json['report']}" in large[1].text
    assert Path(large[1].json["report"]).stat().st_size < 7e6
    assert len(page.texts(".graph g")) == len(page.texts("#steps tbody tr")) == 1000
    for chart, lines in {"held-out": 4, "training": 8, "rate": 4, "throughput": 4, "figure": 1}.items():
        assert [width > 100 for width in page.lines_drawn(chart)] == [True] * lines
    assert max(page.plotted("training")[0]["y"]) == 99
    dots = [trace for trace in page.plotted("sweep")[1::2] if trace["x"]]
    assert sorted(pair for each in dots for pair in zip(each["x"], each["y"], strict=True)) == [
        (n, n) for n in (1, 2, 4, 8)
    ]


def test_it_says_what_differs_and_what_went_wrong(page):
    assert page.texts("#differences th") == ["run", "rate", "remark"]
    assert page.texts("header .pill") == ["5 done", "1 failed", "994 blocked"]
    assert page.texts("#attempts .pill") == ["preempted", "done", "error"]


def test_a_failure_comes_first_with_its_traceback_and_its_command(page, large):
    assert page.texts("h2")[0] == "Failures"
    assert "in fail\n    raise RuntimeError(HOSTILE)" in page.texts("#failures .log")[0]
    assert page.texts("#failures .command")[0].endswith(f"--prefix {large[0].prefix} --run-only '^broken$'")


def test_the_header_has_only_the_flags_that_were_given(project):
    project.write("""
        def flags(parser):
            parser.add_argument("--seeds", type=int, default=1)
            parser.add_argument("--width", type=int, default=1)
        executor_main([step("only")], options=flags)
    """)
    project.run("--width", "2")
    assert gather(project.prefix, read_runs(project.prefix)[0])["flags"] == ["width=2"]


def test_the_axis_can_be_tokens_or_flops(page):
    for choice, each_step in enumerate([1, 10, 700]):
        page.run(f"""var select = document.querySelector('[aria-label="x axis"]'); select.value = {choice}""")
        page.run("select.dispatchEvent(new Event('change'))")
        assert page.plotted("held-out")[0]["x"][-1] == 250_000 * each_step


def test_users_text_stays_text(page):
    assert page.texts("h1") == page.texts("#summaries pre") == [HOSTILE]
    for place in ("#differences td", "#steps td", "#attempts td"):
        assert any(HOSTILE in text for text in page.texts(place))
    assert any(HOSTILE in text for text in page.texts("[data-chart=sweep] .legendtext"))
    assert page.run("[...document.querySelectorAll('main img, main b')].map((each) => each.naturalWidth)") == [9]
    assert "This is no Plotly figure" in page.texts("#figures")[0]


def test_the_command_needs_only_the_prefix(large):
    project, _ = large
    assert Path(project.stepstone("report", "experiment", "--output", "mine.html").json["report"]).name == "mine.html"
    assert "did you mean 'experiment'" in project.stepstone("report", "experimnet", status=2).text
    assert "ends in .html" in project.stepstone("report", "--output", "kit.py", status=2).text
    assert "no experiment has run" in project.stepstone("report", "--prefix", "elsewhere", status=2).text


def test_going_back_to_cached_steps_brings_their_page_back(project):
    project.write("executor_main([step('only', value=os.environ['VALUE'])])")
    first, _ = project.run(VALUE="1"), project.run(VALUE="2")
    assert Path(first["only"]["output_path"]).name in Path(project.run(VALUE="1").json["report"]).read_text()


@pytest.mark.slow
def test_while_training_goes_on_in_a_bucket(browser, tmp_path, bucket):
    with Project(tmp_path, bucket) as project:
        project.write(EXPERIMENT)
        run = project.start_held("rate2", "--run-only", "runs/2")
        browser.open(project.stepstone("report", "--output", "now.html").json["report"])
        assert (browser.texts("#results .pill"), len(browser.lines_drawn("held-out"))) == (["running"], 1)
        browser.assert_quiet()
        project.let_go("rate2")
        assert run.finish().json["report"].startswith(f"{bucket}/_reports/experiment-")
        assert "report" not in project.run("--run-only", "runs/2").json


@pytest.mark.parametrize("seed", range(20))
def test_thinning_keeps_the_last_row_the_highest_loss_and_the_order(seed):
    rng = random.Random(seed)
    rows = [
        {"step": n, "train/loss": round(rng.expovariate(1), 3)} | ({"eval/loss": n} if n % 7 == 0 else {})
        for n in range(1, rng.choice([2, 9, 300, 5000]))
    ]
    found = thin("".join(f"{json.dumps(row)}\n" for row in rows).encode() + b'{"step": 9', rng.choice([1, 500, 10**6]))
    steps, evaluated = found["training"]["step"], [row["step"] for row in rows if "eval/loss" in row]
    assert (found["last"], steps[-1], steps) == (rows[-1], len(rows), sorted(set(steps)))
    assert max(found["training"]["peak"]) == max(row["train/loss"] for row in rows)
    assert len(steps) <= 1000
    assert found["evaluations"].get("eval/loss", [])[-1:] == evaluated[-1:]


def shown(browser, project):
    browser.open(project.stepstone("report").json["report"])
    return browser


@pytest.mark.slow
def test_a_killed_run_and_its_resumption_are_told_truly(browser, project):
    project.write("""
        def train(config):
            if not current_attempt().checkpoint:
                current_attempt().commit(500)
                current_attempt().progress(600, 1000)
                time.sleep(2.5)
            work(config)
        executor_main([step("run", fn=train)])
    """)
    project.start_held("run").kill_everything()
    assert shown(browser, project).texts("#steps td")[1:3] == ["resume", project.plan()["run"]["reason"]]
    assert browser.texts("#attempts td")[2::2][:2] == ["vanished", "100"]
    project.let_go("run")
    project.run()
    *_, state, reason, took = shown(browser, project).texts("#steps td")
    assert (state, reason, float(took.split()[0]) > 1) == ("done", "finished", True)


def test_the_stored_page_follows_drift_and_its_acceptance(browser, project):
    project.write("executor_main([step('a', plain=os.environ['PLAIN'])])")
    page = project.run(PLAIN="1").json["report"]
    for flags, count in (((), 1), (("--accept", "a"), 0)):
        project.run(*flags, status=count, PLAIN="2")
        browser.open(page)
        assert len(browser.texts(".warning")) == count


def test_a_failure_shows_its_traceback(page):
    assert "in fail\n    raise RuntimeError(HOSTILE)" in page.texts("#failures pre")[0]


@pytest.mark.slow
def test_what_is_cut_or_cannot_be_drawn_is_said_and_a_damaged_record_stops_nothing(browser, project):
    project.write("""
        def draw(config):
            import plotly.express as px
            write(config, "a.plotly.json", px.line(x=range(2000), y=range(2000)).to_json())
            write(config, "b.plotly.json", px.scatter_3d(x=[1], y=[1], z=[1]).to_json())
            write(config, "summary.txt", "long " * 5000)
        short = [step(f"short/{n}", fn=lambda config: write(config, "summary.txt", "short")) for n in range(41)]
        executor_main([step("last", *short, fn=draw)])
    """)
    project.run()
    Path(project.prefix, ".stepstone/runs/0123456789abcdef").write_text("{")
    assert [width > 100 for width in shown(browser, project).lines_drawn("figure")] == [True]
    assert "cannot draw a scatter3d" in browser.texts("#figures")[0]
    assert "2 more steps" in browser.texts("#summaries")[0]
    assert "This is cut short. Another 8.4 KiB" in browser.texts("#summaries .card")[0]
    browser.assert_quiet()


@pytest.mark.slow
def test_runs_are_ranked_and_plotted_by_what_compares(browser, project):
    project.write("""
        import json
        from steps import *
        model = ModelConfig(vocab_size=512, hidden_dim=16, intermediate_dim=32, num_layers=1, num_heads=2, max_seq_len=16)
        config = TrainConfig(model=model, data=text_mixture(json.__file__, vocab_size=512), steps=30, batch_size=4)
        runs = grid("rates", config, {"optimizer.learning_rate": [0.01, 0.03, 1e30]})
        letters = train_step("letters", replace(config, data=text_mixture(json.__file__, vocab_size=300, characters=True)))
        executor_main([best_step("best", runs, metric="train/loss"), letters])
    """)
    project.run()
    assert shown(browser, project).texts("#results th")[1] == "bits/byte"
    scores = [float(text) for text in browser.texts("#results td:nth-child(2)")[:2]]
    assert scores == sorted(scores)
    assert browser.texts("#results td:nth-child(4)") == ["1", "1", "1", "2"]
    assert any("different held-out text" in text for text in browser.texts(".warning"))
    assert any("different tokenizers" in text for text in browser.texts(".warning"))
    last_losses = [run.metrics[-1]["train/loss"] for run in load_runs(project.prefix, "rates") if run.state == "done"]
    assert browser.plotted("sweep")[1]["y"][:2] == last_losses
    tops = (
        "[...document.querySelectorAll('[data-chart=sweep] %s .point')].map((each) => each.getBoundingClientRect().top)"
    )
    assert browser.run(tops % ".xy2")[0] < min(browser.run(tops % ".xy")) - 10


def test_a_phone_shows_the_scores_scrolls_over_charts_and_can_be_dark(browser, large):
    with browser.as_phone(dark=True):
        browser.open(large[1].json["report"])
        assert browser.run("document.querySelector('#results td.number').getBoundingClientRect().right") < 390
        assert browser.run("document.documentElement.scrollWidth") <= 390
        assert browser.run("getComputedStyle(document.body).backgroundColor") == "rgb(17, 21, 28)"
        assert browser.swipe_up_on("[data-chart=training]") > 50


def test_run_only_hides_no_failure_and_a_superseded_summary_is_not_shown(project):
    project.write(
        "executor_main([step('b', step('a'), fn=lambda config: write(config, 'summary.txt', 'old')), step('other')])"
    )
    project.run()
    (project.folder / "fail-a").touch()
    project.run("--force", "^a", status=1)
    project.run("--run-only", "other")
    page = gather(project.prefix, read_runs(project.prefix)[0])
    assert ([step["state"] for step in page["steps"]], page["summaries"]) == (["failed", "todo", "cached"], [])
