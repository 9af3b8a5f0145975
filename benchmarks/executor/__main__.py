"""Whole processes beside Marin's, taking turns; and how planning grows.

./run -m benchmarks.executor [--marin PYTHON] [--rounds 3]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from infra.table import columns

DRY = ["--dry_run", "true"]
CASES = {
    "dry run, 2 steps": (2, DRY),
    "dry run, 10,000 steps": (10_000, DRY),
    "run 1,000 steps": (1000, []),
    "the same, all cached": (1000, []),
}


def measure(python: str, executor: str, form: str, steps: int, flags: list[str], prefix: str) -> tuple[float, float]:
    """Seconds, and the most resident memory in MiB."""
    command = [
        python,
        str(Path(__file__).with_name("graph.py")),
        executor,
        form,
        str(steps),
        "--prefix",
        prefix,
        *flags,
    ]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env | {"MARIN_PREFIX": prefix})
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        log.seek(0)
        if status or (not flags and len(list(Path(prefix).glob("step/*/number"))) != steps):
            sys.exit(f"{executor} failed:\n{log.read()[-3000:]}")
    return seconds, usage.ru_maxrss / 1024


def compare(pythons: dict[str, str], rounds: int) -> None:
    seconds = defaultdict(list)
    for _ in range(rounds):
        for executor, python in pythons.items():
            with tempfile.TemporaryDirectory() as folder:
                measure(python, executor, "layers", 2, DRY, f"{folder}/warm-up")
                for case, (steps, flags) in CASES.items():
                    seconds[case, executor].append(
                        measure(python, executor, "layers", steps, flags, f"{folder}/{steps}")[0]
                    )
    rows = [("", *pythons, "ratio")]
    for case in CASES:
        medians = [statistics.median(seconds[case, executor]) for executor in pythons]
        rows.append((case, *(f"{median:.2f} s" for median in medians), f"{medians[-1] / medians[0]:.1f}"))
    print(*columns(rows), "", sep="\n")


def growth() -> None:
    rows = [("dry run", "steps", "time", "memory")]
    for form, steps in (("layers", 10_000), ("layers", 100_000), ("chain", 10_000), ("chain", 100_000)):
        with tempfile.TemporaryDirectory() as folder:
            seconds, memory = measure(sys.executable, "stepstone", form, steps, DRY, folder)
        rows.append((form, f"{steps:,}", f"{seconds:.2f} s", f"{memory:.0f} MiB"))
    print(*columns(rows), sep="\n")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--marin", metavar="PYTHON", help="the interpreter of an environment with marin-core")
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()
compare({"stepstone": sys.executable} | ({"marin": arguments.marin} if arguments.marin else {}), arguments.rounds)
growth()
