"""On one GPU: check the fused kernels, then time two models with packed documents beside compiled PyTorch.

python -m benchmarks.accelerator [--small]
"""

import argparse
import json
import statistics
import subprocess
import sys
from typing import Any

from benchmarks.accelerator.shapes import SHAPES, SMALL
from infra import machine
from infra.table import columns

# Each runs in a process of its own, for at most so many seconds. For two shapes, that is under 8 minutes.
RUNNERS = {"Stepstone": ("with_stepstone", 105), "PyTorch": ("with_pytorch", 130)}


def measure(module: str, shape: dict[str, int], limit: int) -> dict[str, Any]:
    command = [sys.executable, "-m", f"benchmarks.accelerator.{module}", json.dumps(shape)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=limit)
    except subprocess.TimeoutExpired:
        return {"problem": f"did not finish in {limit} s"}
    if done.returncode:
        print(done.stderr[-3000:], file=sys.stderr)
        return {"problem": "failed"}
    *notes, last = done.stdout.splitlines()
    print(*notes, sep="\n", end="\n" if notes else "", flush=True)
    return json.loads(last)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny models, to try the command on a CPU")
    is_small = parser.parse_args().small
    if not is_small and not machine.gpus():
        sys.exit("This machine has no GPU; pass --small to try the command on tiny models.")
    rows, has_failed = [("", "", "tokens/s", "MFU", "Stepstone's ratio", "loss, first to last")], False
    for name, sizes in SHAPES.items():
        name, shape = (f"{name}, cut down", sizes._replace(**SMALL)) if is_small else (name, sizes)
        found = {runner: measure(module, shape._asdict(), limit) for runner, (module, limit) in RUNNERS.items()}
        seconds = {runner: statistics.median(each["seconds"]) for runner, each in found.items() if "seconds" in each}
        at_peak, ours = found["Stepstone"].get("seconds_at_peak"), seconds.get("Stepstone")
        for runner, each in found.items():
            has_failed |= "problem" in each
            if not (step := seconds.get(runner)):
                rows.append((name, runner, each["problem"], "", "", ""))
                continue
            shares = f"{at_peak / step:.1%}" if at_peak else "", f"{step / ours:.2f}" if ours else ""
            losses = f"{each['losses'][0]:.3f} to {each['losses'][-1]:.3f}"
            rows.append((name, runner, f"{shape.batch * shape.seq / step:,.0f}", *shares, losses))
    print(*columns(rows), sep="\n")
    sys.exit(has_failed)


main()
