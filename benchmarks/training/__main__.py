"""Training speed beside PyTorch and Levanter, each in a process of its own, taking turns.

./run -m benchmarks.training [--levanter PYTHON] [--rounds 3]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from infra.table import columns

SHAPE = {"vocab": 8192, "hidden": 512, "mlp": 1792, "layers": 2, "heads": 8, "batch": 4, "seq": 512}
SHAPES = {
    "dense": {**SHAPE, "experts": 0, "top": 2, "shared": 0},
    "moe": {**SHAPE, "experts": 8, "top": 2, "shared": 1792},
    "fine": {**SHAPE, "mlp": 256, "experts": 64, "top": 6, "shared": 512},
}
# What Stepstone asks of glibc for itself. The peers are timed both without and with it.
KEEP_MEMORY = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def answer_of(python: str, script: str, shape: dict[str, int], steps: int, env: dict[str, str]) -> Any:
    command = [python, str(Path(__file__).with_name(script)), json.dumps({**shape, "warmup": 2, "steps": steps})]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    if done.returncode:
        sys.exit(f"{script} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def measure(python: str, script: str, shape: dict[str, int], steps: int, env: dict[str, str]) -> float:
    """Tokens a second, from the median step after warming up."""
    return shape["batch"] * shape["seq"] / statistics.median(answer_of(python, script, shape, steps, env))


def print_cost_of_statistics(name: str, steps: int) -> None:
    root = {"PYTHONPATH": str(Path(__file__).parents[2])}
    found = answer_of(sys.executable, "layer_statistics.py", SHAPES[name], steps, root)
    rows = [(kind, f"{ratio:.3f}", f"{error:.3f}") for kind, (ratio, error) in found.items()]
    print(
        *columns([(f"{name}, with layer statistics", "time over a step without", "standard error"), *rows]),
        "",
        sep="\n",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--levanter", metavar="PYTHON", help="the interpreter of an environment with marin-levanter")
    parser.add_argument("--rounds", type=int, default=3, help="with 0, time only the statistics of the layers")
    parser.add_argument("--statistics-steps", type=int, default=30, help="with 0, leave those out")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--shape", choices=list(SHAPES), action="append")
    arguments = parser.parse_args()
    always = {
        "Stepstone": (sys.executable, "with_stepstone.py", {}),
        "PyTorch": (sys.executable, "with_pytorch.py", {}),
        "PyTorch, memory kept": (sys.executable, "with_pytorch.py", KEEP_MEMORY),
        "matmul limit": (sys.executable, "matmul_limit.py", {}),
    }
    for name in arguments.shape or SHAPES:
        if arguments.statistics_steps:
            print_cost_of_statistics(name, arguments.statistics_steps)
        if not arguments.rounds:
            continue
        has_levanter = arguments.levanter and name != "fine"  # Its script has only Mixtral's form of experts.
        runners: dict[str, tuple[str, str, dict[str, str]]] = always | (
            {"Levanter": (arguments.levanter, "with_levanter.py", {})} if has_levanter else {}
        )
        rows = [(name, "tokens/s", "range", "Stepstone's ratio")]
        rates: dict[str, list[float]] = {runner: [] for runner in runners}
        for _ in range(arguments.rounds):
            for runner, (python, script, env) in runners.items():
                rates[runner].append(measure(python, script, SHAPES[name], arguments.steps, env))
        ours = statistics.median(rates["Stepstone"])
        for runner, found in rates.items():
            rate = statistics.median(found)
            rows.append((runner, f"{rate:,.0f}", f"{min(found):,.0f} to {max(found):,.0f}", f"{ours / rate:.2f}"))
        print(*columns(rows), "", sep="\n", flush=True)


main()
