"""Find the best learning rate at four widths, with μP and without.

./run -m benchmarks.mup
"""

import pydoc
import sys
import tempfile
from pathlib import Path

from executor import run_steps
from steps import AdamConfig, ModelConfig, Mup, ScalingRules, TrainConfig, text_mixture, tune_step, with_changes
from steps.studies.outputs import read_findings

WIDTHS = (32, 64, 128, 256)


def main(folder: str) -> None:
    corpus = Path(folder, "corpus.txt")
    modules = (
        "builtins",
        "os",
        "typing",
        "asyncio.events",
        "logging",
        "argparse",
        "decimal",
        "collections",
        "unittest",
    )
    corpus.write_text("".join(pydoc.plain(pydoc.render_doc(name)) for name in modules))
    narrow = TrainConfig(
        model=ModelConfig(
            vocab_size=512, hidden_dim=32, intermediate_dim=64, num_layers=2, num_heads=2, max_seq_len=32
        ),
        data=text_mixture(str(corpus), vocab_size=512),
        optimizer=AdamConfig(learning_rate=0.01, warmup=0.1),
        steps=200,
        batch_size=8,
    )
    for label, mup in {"mup": Mup(width=32, head_size=16), "plain": None}.items():
        searches = []
        for width in WIDTHS:
            model = ScalingRules(depth_exponent=0).model_at(with_changes(narrow.model, {"mup": mup}), width)
            searches.append(
                tune_step(f"{label}/{width}", with_changes(narrow, {"model": model}), ["optimizer.learning_rate"])
            )
        run_steps(searches, prefix=f"{folder}/outputs")
        for width in WIDTHS:
            (path,) = Path(folder, "outputs", label, str(width)).glob("tuning-*")
            found = read_findings(str(path), "tuning.json")
            rate = found["optimum"]["optimizer.learning_rate"]
            print(
                f"{label}, width {width}: the best rate is {rate:g}, with a loss of {found['score']:.3f}",
                file=sys.stderr,
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
