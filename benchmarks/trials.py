"""Time a further trial of the README's small run, beside a bare start of Python with JAX.

./run -m benchmarks.trials
"""

import os
import pydoc
import statistics
import subprocess
import sys
import tempfile
import time

from executor import run_steps
from steps import AdamConfig, ModelConfig, TrainConfig, text_mixture, train_step, with_changes

TRIALS = 6
ROUNDS = 3
BARE_STARTS = {"import jax": "import jax", "and a first result": "import jax; jax.numpy.ones(3).sum().item()"}


def seconds_to_start(program: str) -> float:
    began = time.monotonic()
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
    return time.monotonic() - began


def seconds_to_train(config: TrainConfig, numbers: range) -> float:
    """The trials differ in their rate and their seed, and run one after the other."""
    changes = ({"optimizer.learning_rate": 0.01 + number / 1e4, "seed": number} for number in numbers)
    runs = [train_step("small/trial", with_changes(config, each)) for each in changes]
    began = time.monotonic()
    run_steps(runs, prefix="outputs", max_concurrent=1)
    return time.monotonic() - began


def main() -> None:
    with open("corpus.txt", "w") as corpus:
        corpus.write(pydoc.render_doc("builtins", renderer=pydoc.plaintext))  # type: ignore[attr-defined]
    config = TrainConfig(
        model=ModelConfig(
            vocab_size=512, hidden_dim=32, intermediate_dim=64, num_layers=1, num_heads=2, max_seq_len=32
        ),
        data=text_mixture("corpus.txt", vocab_size=512),
        optimizer=AdamConfig(learning_rate=0.01, warmup=4, decay=10),
        steps=40,
        batch_size=8,
    )
    first = seconds_to_train(config, range(1))
    further, bare = [], {name: list[float]() for name in BARE_STARTS}
    for start in range(100, 100 * (ROUNDS + 1), 100):
        one = seconds_to_train(config, range(start, start + 1))
        further.append((seconds_to_train(config, range(start + 1, start + 2 + TRIALS)) - one) / TRIALS)
        for name, program in BARE_STARTS.items():
            bare[name] += [seconds_to_start(program) for _ in range(3)]
    trial = statistics.median(further)
    print(f"the first trial, with its data: {first:.1f} s; a further one: {trial:.2f} s")
    for name, times in bare.items():
        print(
            f"{name}: {statistics.median(times):.2f} s, so a trial is {trial / statistics.median(times):.2f} times that"
        )


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
