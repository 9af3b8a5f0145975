"""Train a small model with FP8 matmuls and without, with the usual scaling and with unit scaling.

./run -m benchmarks.float8 [--seeds 2]
"""

import argparse
import statistics
import tempfile
from typing import Any

from executor import run_steps
from experiments.exp4021 import LOCAL
from infra.table import columns
from steps import load_runs, train_step, with_changes

PRECISIONS = {"bfloat16": "compute=bfloat16", "FP8": "compute=bfloat16,matmul=float8"}
DENSE: dict[str, Any] = {"model.num_experts": 0, "model.shared_expert_intermediate_dim": 0, "steps": 500}
UNIT: dict[str, Any] = {
    "model.unit_scale": True,
    "model.residual_alpha": "mean",
    "optimizer.max_grad_norm": None,
    "optimizer.learning_rate": 0.05,
    "optimizer.weight_decay": 0.0,
}
MODELS = {"scaled": DENSE, "unit": DENSE | UNIT}


def main(prefix: str, seeds: int) -> None:
    rows = [("bits a byte", *PRECISIONS, "difference by seed")]
    for model, changes in MODELS.items():
        found = []
        for label, mp in PRECISIONS.items():
            configs = [with_changes(LOCAL, changes | {"mp": mp, "seed": seed}) for seed in range(seeds)]
            run_steps([train_step(f"{model}/{label}/{each.seed}", each) for each in configs], prefix=prefix)
            found.append([run.result["eval/bpb"] for run in load_runs(prefix, f"^{model}/{label}/")])
        differences = ", ".join(f"{fp8 - usual:+.4f}" for usual, fp8 in zip(*found, strict=True))
        rows.append((model, *(f"{statistics.mean(each):.4f}" for each in found), differences))
    print(*columns(rows), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch, parser.parse_args().seeds)
