"""A run with a block of its own is scored through that block, whoever asks and whatever has been edited since."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.project import output

BLOCKS = """
    import jax
    from steps.core.layers import Block
    import settings
    class Scaled(Block):
        gain: jax.Array
        def __call__(self, x, context):
            y, routing = super().__call__(x, context)
            return x + 1.0 * settings.FACTOR * self.gain * (y - x), routing
"""
EXPERIMENT = """
    import settings
    from steps import *
    settings.FACTOR = 20.0
    class Mine(ModelConfig):
        def declare_block(self):
            from blocks import Scaled
            from steps.core.layers import param
            return Scaled.declare(self, gain=param("gain", embed=self.hidden_dim))
    model = Mine(vocab_size=260, hidden_dim=8, intermediate_dim=8, num_layers=1, num_heads=1, max_seq_len=8)
    data = text_mixture("corpus.txt", vocab_size=260)
    another_host = {"XDG_CONFIG_HOME": os.path.abspath("another-home")}
    run = train_step("run", TrainConfig(model=model, data=data, steps=2, batch_size=2), env_vars=another_host)
    tokens = data.validation
    executor_main([run, *(evaluate_step(name, run, tokens, max_sequences=2) for name in os.environ["SCORES"].split())])
"""


@pytest.mark.slow
def test_scores_never_pass_through_an_edited_block(project):
    def loss(name, *flags, status=0, **env):
        run = project.run(*flags, status=status, SCORES=name, **env)
        return run.text if status else json.loads(output(run[name], "evaluation.json"))["eval/loss"]

    colleague = {"STEPSTONE_SIGNING_KEY": "the key of a colleague"}
    (project.folder / "corpus.txt").write_text(Path(json.__file__).read_text())
    project.write("FACTOR = 1.0", "settings.py")
    project.write(BLOCKS, "blocks.py")
    project.write(EXPERIMENT)
    trained = loss("first")
    assert loss("by-a-colleague", **colleague) == trained

    project.edit("1.0 *", "-5.0 *", "blocks.py")
    assert loss("edited", "--accept", "^run") == trained
    (folder,) = Path(project.prefix).glob("run-*")
    shutil.copytree(folder, project.folder / "copied")
    (folder / "own_model.pickle").rename(project.folder / "kept")  # The first release stored no code.
    state = next(folder.glob(".stepstone/*/state"))
    record = json.loads(state.read_text())
    del record["result"]["outputs"]["own_model.pickle"]
    record["result"]["checksums"].pop("own_model.pickle", None)
    state.write_text(json.dumps(record))
    assert "has changed since it was trained (Scaled" in loss("without-code", status=1)

    (project.folder / "blocks.py").unlink()
    sample = "sample", "copied", "def", "--tokens", "1"
    mine = project.stepstone(*sample).json
    project.env |= colleague
    assert "--trust-code" in project.stepstone(*sample, status=2).text
    assert project.stepstone(*sample, "--trust-code").json == mine
