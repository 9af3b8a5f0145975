"""The examples in the docs run, in one folder as a reader would have them, and their links lead somewhere."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from steps import load_batch, load_runs
from tests.support.corpus import ids_in
from tests.support.project import ROOT, Project, output
from tests.support.trackers import tensorboard_rows, wandb_sessions
from tests.support.training import losses, read_metrics

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLES = {
    name: source
    for page in PAGES
    for source, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", page.read_text(), re.DOTALL)
}


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("reader")) as project:
        for name, source in EXAMPLES.items():
            (project.folder / name).write_text(source)
        for absent in ("ray", "gcsfs"):
            (project.folder / f"{absent}.py").write_text("raise ImportError('a local run must do without this')")
        (project.folder / "corpus.txt").write_bytes(
            subprocess.check_output([sys.executable, "-m", "pydoc", "builtins"])
        )
        yield project


def run(project, example, *flags, replacing=("", ""), status=0):
    (project.folder / "now.py").write_text(EXAMPLES[example].replace(*replacing))
    return project.launch([sys.executable, "now.py", *flags, "--json"]).finish(status)


def json_example(page):
    return re.findall("```json\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[0]


def trained(run):
    return [step["name"] for step in run.json["steps"] if "training" in step and step["state"] == "done"]


def test_every_example_is_run_here():
    assert len(EXAMPLES) == sum(len(re.findall(r"```python\n# \w+\.py\n", page.read_text())) for page in PAGES)
    assert sorted(EXAMPLES) == sorted(set(re.findall(r'run\(reader, "(\w+\.py)"', Path(__file__).read_text())))


def test_the_readmes_experiment_says_why_it_would_rerun(reader):
    assert [*run(reader, "small.py").states] == ["tokenizer/text", "tokens/text", "small/adam"]
    faster = run(reader, "small.py", "--dry-run", replacing=("learning_rate=0.01", "learning_rate=0.02"))
    assert faster["small/adam"]["reason"] == "optimizer.learning_rate: 0.01 → 0.02"
    assert "declare_equivalent" not in faster.text
    assert (
        "raise vocab_size"
        in run(reader, "small.py", replacing=("ModelConfig(vocab_size=512", "ModelConfig(vocab_size=64"), status=2).text
    )
    longer = run(reader, "small.py", "--dry-run", replacing=("steps=40", "steps=60"))
    assert 'branch_step(NEW_NAME, EARLIER_RUN, {"steps": 60}, at=30)' in longer.text


def test_writing_an_experiment(reader):
    assert "8 words" in run(reader, "words.py").text


@pytest.mark.slow
def test_cleaning(reader):
    counts = json.loads(output(run(reader, "clean.py")["clean/unique"], "counts.json"))
    assert 0 < counts["kept"] < counts["read"]


@pytest.mark.slow
def test_chat_and_preferences(reader):
    (reader.folder / "chat.jsonl").write_text(json_example("chat.md"))
    assert "eos_token" in output(run(reader, "tuned.py")["small/tuned-export"], "chat_template.jinja")
    assert (
        reader.stepstone("sample", "small/tuned", "Is ice cold?", "--chat", "--temperature", 0).json["completion"]
        == "Yes."
    )
    (reader.folder / "pairs.jsonl").write_text(json_example("post-training.md"))
    preferred = run(reader, "preferred.py")
    assert read_metrics(preferred["small/preferred"]["output_path"])[-1]["train/accuracy"] == 1
    assert json.loads(output(preferred["small/adapter"], "adapter_config.json"))["r"] == 4


def test_data(reader):
    assert len(ids_in(run(reader, "corpus.py")["tokens/email"])) == 50_000


@pytest.mark.slow
def test_training_with_an_export_muon_and_an_optimizer_of_ones_own(reader):
    custom = run(reader, "custom.py")
    assert json.loads(output(custom["small/exported"], "config.json"))["model_type"] == "llama"
    curves = [losses(custom[f"small/{name}"]["output_path"]) for name in ("adam", "lion", "muon")]
    assert [len({curve[step] for curve in curves}) for step in (0, 1)] == [1, 3]
    assert all(curve[-1] < curve[0] - 0.5 for curve in curves)


@pytest.mark.slow
def test_a_block_of_ones_own(reader):
    assert len(EXAMPLES["gated.py"].splitlines()) <= 30
    gated = run(reader, "gated.py")
    folder, weights = (
        gated["small/gated"]["output_path"],
        np.load(f"{gated['small/gated-weights']['output_path']}/weights.npz"),
    )
    stored = sum(weight.size for weight in weights.values())
    assert (
        gated["small/gated"]["training"]["parameters"]
        == stored
        == run(reader, "small.py")["small/adam"]["training"]["parameters"] + 32 * 32
    )
    first, *_, last = read_metrics(folder)
    assert first["block/loss/gate"] == pytest.approx(0.01 * first["block/gate"], rel=1e-4)
    assert last["train/loss"] < first["train/loss"] - 0.5

    (reader.folder / "jax.py").write_text("raise ImportError('a later plan must do without this')")
    assert set(run(reader, "gated.py", "--dry-run").states.values()) == {"cached"}
    (reader.folder / "jax.py").unlink()
    wider = run(reader, "gated.py", "--dry-run", replacing=("heads=self.num_heads", "heads=2 * self.num_heads"))
    assert wider["small/gated"]["drift"]

    (reader.folder / "now.py").unlink()
    (reader.folder / "short.txt").write_text("Return the absolute value of the argument.")
    assert reader.stepstone("eval", folder, "short.txt").json["loss"] < first["train/loss"]
    assert reader.stepstone("sample", folder, "Return", "--tokens", 5).json["completion"]
    flags = ["--model", folder, "--hardware", "h100", "--devices", 1, "--global-batch", 8]
    assert reader.stepstone("plan", *flags).json["parameters"] == stored


@pytest.mark.slow
def test_a_bad_document_is_found_and_skipped(reader):
    text = run(reader, "spiky.py").text + reader._runs[-1]._out.read_text()
    dirty, skipping = load_runs(reader.prefix, "^dirty/")
    garbage = json.loads((reader.folder / "dirty.jsonl").read_text().splitlines()[100])["text"]
    step = max(dirty.metrics[30:], key=lambda row: row["train/loss"])["step"]
    assert any(len(each) > 16 and each in garbage for each in load_batch(dirty, step).texts)
    assert re.search(r"step \d+, tokens \d+ to \d+ of text: (.*)", text)[1] in garbage
    steps = [spike["step"] for spike in dirty.spikes]
    assert step in steps and f'branch_step("dirty/run-skip", run, at={steps[0] - 1}, skip={steps})' in text
    assert skipping.spikes == [] and [row["step"] for row in skipping.metrics] == sorted({*range(1, 101)} - {*steps})
    assert reader.stepstone("batch", "dirty/run", step).json["documents"][0]["text"] == load_batch(dirty, step).texts[0]


def test_a_search_of_ones_own(reader):
    assert "stopped at a width of 0.25" in run(reader, "halve.py").text


@pytest.mark.slow
def test_a_search_for_the_rate_then_a_branch_of_the_best(reader):
    first = run(reader, "study.py", "--max-concurrent", 1)
    *trials, branch = trained(first)
    scores = [read_metrics(first[name]["output_path"])[-1]["eval/loss"] for name in trials]
    assert (branch, first["study/search"]["output_path"]) == (
        "study/longer",
        first[trials[np.argmin(scores)]]["output_path"],
    )
    parent, longer = losses(first["study/search"]["output_path"]), losses(first[branch]["output_path"])
    assert (len(longer), longer[:31]) == (60, parent[:31])
    assert np.load(f"{first['study/weights']['output_path']}/weights.npz")["embedding"].shape == (512, 32)

    assert reader.stepstone("show", "study/search").json["output_path"] == first["study/search"]["output_path"]
    assert set(run(reader, "study.py").states.values()) == {"cached"}
    wider = run(reader, "study.py", replacing=("threshold=0.05", f"threshold=99, max_trials={len(trials) + 1}"))
    assert trained(wider) == [f"study/search/learning_rate={0.002 * 8 ** len(trials)}"]


@pytest.mark.slow
def test_the_report_of_that_study(reader, browser):
    study = run(reader, "study.py")
    browser.open(reader.stepstone("report").json["report"])
    rates = [float(name.partition("=")[2]) for name in study.states if "=" in name]
    _, dots, _, chosen = browser.plotted("sweep")
    assert (dots["x"], chosen["y"]) == (rates, [min(dots["y"])])
    assert len(browser.lines_drawn("rate")) == len(rates) + 1
    browser.assert_quiet()


@pytest.mark.slow
def test_a_task(reader):
    items = [{"query": "Return the", "choices": [word, "qzx"], "gold": 0} for word in ("object", "value", "string")]
    (reader.folder / "quiz.jsonl").write_text("\n".join(map(json.dumps, items)))
    found = json.loads(output(run(reader, "scored.py")["quiz/compare"], "comparison.json"))
    assert found["tasks"]["quiz"]["acc"]["means"] == {"early": 1, "final": 1}


@pytest.mark.slow
def test_a_mixture_is_found_and_a_rate_is_tuned_on_it(reader, browser):
    (reader.folder / "other.txt").write_bytes(subprocess.check_output([sys.executable, "-m", "pydoc", "os"]))
    first = run(reader, "mixed.py", replacing=("max_trials=9", "max_trials=3"))
    (mixture,) = (
        json.loads(output(step, "mixture.json")) for step in first.json["steps"] if step["name"] == "mix/mixture"
    )
    trials = {
        name: read_metrics(first[name]["output_path"])[-1] for name in trained(first) if name.startswith("tuned/")
    }
    assert (len(mixture["proxies"]), len(trials)) == (5, 3)
    assert (
        first["tuned"]["output_path"] == first[min(trials, key=lambda name: trials[name]["eval/loss"])]["output_path"]
    )
    sources = first[next(iter(trials))]["sources"]
    assert sources["os"]["tokens"] / (40 * 8 * 32) == pytest.approx(mixture["weights"]["os"], abs=1e-3)
    browser.open(reader.stepstone("report").json["report"])
    assert "The proposed mixture" in browser.run("document.querySelector('#verdict p').textContent")
    assert browser.run("document.querySelectorAll('#figures .js-plotly-plot').length") == 2
    browser.assert_quiet()

    again = reader.launch([sys.executable, "-X", "importtime", "now.py", "--json"]).finish()
    assert set(again.states.values()) == {"cached"}
    assert {"numpy", "jax", "steps"} & set(re.findall(r"^import time:.*\| +(\w+)", again.text, re.MULTILINE)) == {
        "steps"
    }


def test_a_ladder_plans_its_runs(reader):
    assert sum("training" in step for step in run(reader, "ladder.py", "--dry-run").json["steps"]) == 8


@pytest.mark.slow
def test_the_tutorial(reader, browser):
    counts = json.loads(output(run(reader, "texts.py")["clean/unique"], "counts.json"))
    assert 0 < counts["kept"] < counts["read"]
    assert run(reader, "texts.py", "--dry-run", replacing=("1500", "3000")).drift("clean/useful")
    arms = run(reader, "arms.py")
    assert losses(arms["arms/baseline"]["output_path"]) != losses(arms["arms/parallel"]["output_path"])
    (reader.folder / "questions.jsonl").write_text(json_example("tutorial.md"))
    scores = json.loads(output(run(reader, "quiz.py")["scores/compare"], "comparison.json"))
    assert min(scores["tasks"]["python"]["acc"]["means"].values()) >= 0.8

    first = run(reader, "verdict.py")
    verdict = json.loads(output(first["verdict"], "verdict.json"))
    assert len(trained(first)) == 8
    assert 0.5 < verdict["speedup"] < 2 and verdict["interval"][0] < verdict["speedup"] < verdict["interval"][1]
    assert set(run(reader, "verdict.py").states.values()) == {"cached"}
    browser.open(reader.stepstone("report").json["report"])
    assert browser.lines_drawn("figure")
    browser.assert_quiet()
    with browser.as_phone(dark=False):
        browser.open(reader.stepstone("report").json["report"])
        assert "holds only at these settings" in browser.run("document.querySelector('#verdict p').textContent")
        assert browser.run("document.querySelector('#verdict p').getBoundingClientRect().bottom") < 600
    more = run(reader, "verdict.py", "--dry-run", replacing=("2e10]", "2e10, 9e10]"))
    todo = [name for name, state in more.states.items() if state != "cached"]
    assert ["/9e10-" in name for name in todo] == [True] * 4 + [False]


@pytest.mark.slow
def test_exploring_from_python(reader):
    run(reader, "explore.py", "--flags-are-not-read")
    assert [each.config["optimizer.learning_rate"] for each in load_runs(reader.prefix, "^rates/")] == [0.003, 0.01]


def test_the_api_reference_is_up_to_date():
    generated = runpy.run_path(str(ROOT / "docs/generate_api.py"))["reference"]()
    pages = [ROOT / "docs/api.md", *ROOT.glob("docs/api/*.md")]
    stored = {str(page.relative_to(ROOT / "docs")): page.read_text() for page in pages}
    assert stored == generated, "run docs/generate_api.py"


@pytest.mark.slow
def test_trackers(reader):
    folder = Path(run(reader, "tracked.py")["small/tracked"]["output_path"])
    assert wandb_sessions(reader.folder)[0][1] == (rows := read_metrics(folder))
    assert len(board := tensorboard_rows(folder / "tensorboard")) == len(rows) == 40
    assert board[19]["layer/0/update_norm"] == pytest.approx(rows[19]["layer/0/update_norm"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
