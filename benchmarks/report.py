"""`stepstone report` on 1,000 steps and a million metric rows, beside parsing those rows with `json`.

./run -m benchmarks.report
"""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from executor import ExecutorStep, executor_main, this_output_path

RUNS, ROWS, STEPS = 10, 100_000, 1000
KEYS = ["train/loss", "optim/learning_rate", "grad/norm", "throughput/tokens_per_second"]


@dataclass(frozen=True)
class RunConfig:
    path: str

    def describe_work(self) -> dict[str, Any]:
        return {"training": {"steps": ROWS, "tokens": ROWS, "flops": ROWS, "parameters": 1}}


def write_metrics(config: RunConfig) -> None:
    with open(config.path, "w") as file:
        for step in range(1, ROWS + 1):
            print(
                json.dumps({"step": step} | dict.fromkeys(KEYS + ["eval/loss"] * (step % 100 == 0), 1 / step)),
                file=file,
            )


def main() -> None:
    steps = [ExecutorStep(f"run/{n}", write_metrics, RunConfig(this_output_path("metrics.jsonl"))) for n in range(RUNS)]
    for n in range(RUNS, STEPS):
        steps.append(ExecutorStep(f"other/{n}", len, [steps[n // 2]]))
    with tempfile.TemporaryDirectory() as prefix:
        executor_main(steps, argv=["--prefix", prefix])
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "steps.command", "report", "--prefix", prefix], check=True)
        middle = time.perf_counter()
        for path in Path(prefix).glob("run/*/metrics.jsonl"):
            for line in path.read_bytes().splitlines():
                json.loads(line)
        ours, parsing = middle - start, time.perf_counter() - middle
        size = next(Path(prefix).glob("_reports/*")).stat().st_size
    print(f"report {ours:.2f} s, {size / 1e6:.1f} MB; parsing {parsing:.2f} s; ratio {parsing / ours:.1f}")


if __name__ == "__main__":
    main()
