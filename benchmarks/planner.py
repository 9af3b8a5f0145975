"""The planner's error for our own core on this machine: memory beside XLA's analysis, and time after calibrating.

./run -m benchmarks.planner [--memory-only]
"""

import argparse
import statistics
import time
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from infra import ResourceConfig
from infra.table import columns
from steps import MeshConfig, Mixture, ModelConfig, TrainConfig, TrainerConfig
from steps.core.batches.inputs import to_batch
from steps.core.calibration import calibrate
from steps.core.mesh.hosts import start_jax
from steps.core.update.trainer import Trainer
from steps.planner import estimate
from steps.training.config import update_rule_of

BASE = ModelConfig(vocab_size=8192, hidden_dim=512, intermediate_dim=1792, num_layers=2, num_heads=8, max_seq_len=512)
NARROW = replace(BASE, vocab_size=2048, hidden_dim=256, intermediate_dim=768, num_heads=4, max_seq_len=256)
MOE = replace(NARROW, num_experts=8, shared_expert_intermediate_dim=768)
CASES: dict[str, tuple[ModelConfig, int, dict[str, Any]]] = {  # A model, its batch, and settings.
    "dense": (BASE, 4, {}),
    "deep": (replace(NARROW, num_layers=8), 8, {}),
    "deep, remat": (replace(NARROW, num_layers=8), 8, {"remat": True}),
    "long": (replace(NARROW, max_seq_len=2048, num_kv_heads=2), 2, {}),
    "large vocabulary": (replace(NARROW, vocab_size=50_000, tie_embeddings=True), 8, {"micro_batch_size": 4}),
    "wide, small batch": (replace(BASE, hidden_dim=1024, intermediate_dim=2816, max_seq_len=128), 2, {}),
    "moe": (MOE, 8, {}),
    "moe, deep": (replace(MOE, num_layers=6, num_experts=16, intermediate_dim=256), 16, {"micro_batch_size": 4}),
    "fsdp 4": (replace(BASE, num_layers=6), 16, {"mesh": MeshConfig(fsdp=4)}),
    "fsdp 4, remat": (replace(BASE, num_layers=12), 16, {"mesh": MeshConfig(fsdp=4), "remat": True}),
    "tensor 2, data 2": (replace(BASE, num_layers=6), 8, {"mesh": MeshConfig(data=2, tensor=2)}),
    "expert 4": (replace(MOE, num_layers=6), 16, {"mesh": MeshConfig(expert=4)}),
}


def main(timed: bool) -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    start_jax(ResourceConfig())
    hardware = calibrate() if timed else None
    rows: list[tuple[str, ...]] = [("", "XLA's MiB", "error", "step", "error")]
    for name, (model, size, settings) in CASES.items():
        config = TrainConfig(
            model=model, data=Mixture(components={}), steps=1, batch_size=size, trainer=TrainerConfig(**settings)
        )
        trainer = Trainer(update_rule_of(config), jax.devices()[: 4 if "mesh" in settings else 1])
        ids = np.random.default_rng(0).integers(1, model.vocab_size, (size, model.max_seq_len + 1))
        batch = trainer.model.place(to_batch(list(ids), model.max_seq_len, [0] * size), size)
        step = trainer.step.lower(trainer.abstract_state, batch, np.float32(0)).compile()
        memory = step.memory_analysis()
        total = memory.argument_size_in_bytes + memory.temp_size_in_bytes
        row = [name, f"{total / 2**20:,.0f}", f"{trainer.estimate.peak_bytes / total - 1:+.0%}", "", ""]
        if hardware and "mesh" not in settings:  # Simulated devices share their cores.
            state, seconds = trainer.initial_state(), []
            for _ in range(6):
                began = time.perf_counter()
                state, _ = jax.block_until_ready(step(state, batch, np.float32(1e-4)))
                seconds.append(time.perf_counter() - began)
            measured = statistics.median(seconds[1:])
            expected = estimate(trainer.estimate.job, trainer.estimate.layout, hardware).step_seconds
            row[3:] = f"{measured:.2f} s", f"{expected / measured - 1:+.0%}"
        rows.append(tuple(row))
    print(*columns(rows), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory-only", action="store_true")
    main(not parser.parse_args().memory_only)
