"""A researcher's day in a notebook, in a real Jupyter kernel, and stopping one of two real training runs."""

import textwrap
import time

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.training import losses

pytestmark = pytest.mark.slow

CONFIG = """
import json, os
from steps import *
config = TrainConfig(
    model=ModelConfig(vocab_size=300, hidden_dim=16, intermediate_dim=32, num_layers=1, num_heads=2, max_seq_len=16),
    data=text_mixture(json.__file__, vocab_size=300),
    optimizer=AdamConfig(learning_rate=0.01),
    steps=20,
    batch_size=4,
)
"""
CELLS = [
    """
    from executor import *
    def square(config):
        return {"square": config["x"] ** 2}
    step = lambda: ExecutorStep("square", square, {"x": versioned(3)})
    first = run_steps([step()])["square"]
    assert (first.state, first.value) == ("done", {"square": 9})
    """,
    """
    def square(config):  # The same code in another cell.
        return {"square": config["x"] ** 2}
    again = run_steps([step()])["square"]
    assert (again.state, again.value, again.drift) == ("cached", {"square": 9}, ())
    """,
    """
    def square(config):
        return {"square": config["x"] ** 3}
    try:
        run_steps([step()])
    except RunFailed as error:
        refusal = str(error)
    assert "square: code of square changed" in refusal
    assert run_steps([step()], force=True)["square"].value == {"square": 27}
    """,
    """
    def square(config):
        return config["a line in a cell"]
    try:
        run_steps([step()], force=True)
    except RunFailed as error:
        message = str(error)
    assert 'return config["a line in a cell"]' in message
    """,
    CONFIG + 'results = run_steps(grid("runs", config, {"optimizer.learning_rate": [0.01, 0.02]}))',
    """
    import pandas
    runs = load_runs(pattern="^runs/")
    table = pandas.json_normalize(runs)
    assert table["config.optimizer.learning_rate"].tolist() == [0.01, 0.02]
    assert table["result.eval/loss"].tolist() == [pandas.DataFrame(run.metrics)["eval/loss"].iloc[-1] for run in runs]
    assert [runs[0].config[name] for name in ("model.hidden_dim", "model.sliding_window", "optimizer")] == [16, None, "AdamConfig"]
    """,
    """
    model = load_model(runs[0])
    text = model.generate("def dump", tokens=8, seed=1)
    assert text and text == load_model(results[runs[0].name]).generate("def dump", tokens=8, seed=1)
    assert 0 < model.score("import json")["loss"] < 5.7
    whole, start = model.score("the the the"), model.score("the the")
    gain = start["loss"] * start["tokens"] - whole["loss"] * whole["tokens"]
    assert abs(model.log_probability("the the", " the") - gain) < 1e-3
    """,
    """
    # This process has JAX loaded by now, and steps must still run.
    assert run_steps(later := train_step("later", config))[later].state == "done"
    print(load_model(later).generate("def dump", tokens=8, seed=1) == text)
    """,
]


def test_a_notebook(project):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(textwrap.dedent(cell)) for cell in CELLS])
    NotebookClient(notebook, timeout=300).execute(cwd=project.folder, env=project.environment)
    printed = ["".join(output.get("text", "") for output in cell.outputs) for cell in notebook.cells]
    assert "drift: " in printed[2]
    assert printed[-1].endswith("True\n")


def test_one_of_two_runs_is_stopped_and_resumes_to_the_same_losses(project):
    waits = """
@dataclass(frozen=True, kw_only=True)
class Slowed(AdamConfig):
    def build(self, learning_rate, params):
        import jax
        jax.debug.callback(lambda: time.sleep(0.05 * os.path.exists("slow")))
        return super().build(learning_rate, params)

config = replace(config, steps=400, optimizer=Slowed(learning_rate=0.01))
executor_main([train_step(name, config) for name in ("one", "two")])
"""
    project.write(CONFIG + waits)
    (project.folder / "slow").touch()
    run = project.start()

    def is_under_way():
        time.sleep(1)
        listed = project.stepstone("ls", "^one", status=None).json.get("steps")
        return listed and (listed[0]["progress"] or {}).get("done") and listed[0]["progress"]["summary"]

    assert "loss" in run.until(is_under_way)
    saved = project.stepstone("stop", "one").json["checkpoint"]
    (project.folder / "slow").unlink()
    assert (run.finish(130).states["one"], run.states["two"]) == ("resume", "done")
    assert "one: compiling" in run.text
    assert 0 < saved == len(losses(run["one"]["output_path"])) < 400
    again = project.run()
    assert f"one: from step {saved}" in again.text
    assert losses(again["one"]["output_path"]) == losses(again["two"]["output_path"])
