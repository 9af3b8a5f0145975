"""The planner's picture of the core, against the core."""

import math
from dataclasses import replace

import jax
import numpy as np
import pytest

from benchmarks.planner import CASES
from experiments.exp4021 import FULL
from steps import MeshConfig
from steps.core.update.trainer import Trainer
from steps.planner import find_hardware
from steps.planner.run_layout import mesh_of, training_layout
from steps.training.config import update_rule_of
from tests.support.reference import random_batch
from tests.support.training import DENSE, MOE, tiny_config

TRIMMED = replace(DENSE, qkv_bias=True, qk_norm=True, tie_embeddings=True, head_dim=6)


def bytes_on_one_device(tree):
    arrays = [leaf for leaf in jax.tree.leaves(tree) if leaf.ndim]
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in arrays)


@pytest.mark.parametrize("model", [DENSE, TRIMMED, MOE], ids=["dense", "trimmed", "moe"])
def test_weights_and_optimizer_bytes_are_exact_on_every_mesh(model):
    meshes = [
        (fsdp, expert, tensor)
        for fsdp in (1, 2, 4, 8)
        for expert in ((1, 2, 4) if model.num_experts else (1,))
        for tensor in (1, 2)
    ]
    for fsdp, expert, tensor in (mesh for mesh in meshes if math.prod(mesh) <= 8):
        mesh = MeshConfig(fsdp=fsdp, expert=expert, tensor=tensor, vocab_multiple=16 * fsdp)
        settings = {"mesh": mesh, "ema_beta": 0.9 if tensor > 1 else None}
        trainer = Trainer(
            update_rule_of(tiny_config(model, mp="bfloat16" if fsdp == 2 else "float32", trainer=settings)),
            jax.devices("cpu"),
        )
        state, expected = trainer.abstract_state, trainer.estimate.stages[0].bytes_by_cause
        assert bytes_on_one_device(state.weights) == expected["weights"]
        assert bytes_on_one_device((state.optimizer, state.average)) == expected["optimizer"]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["deep", "large vocabulary", "fsdp 4, remat", "expert 4"])
def test_peak_memory_is_within_a_quarter_of_xlas_analysis(case):
    model, size, settings = CASES[case]
    config = tiny_config(model, batch_size=size, trainer=settings)
    trainer = Trainer(update_rule_of(config), jax.devices("cpu")[: 4 if "mesh" in settings else 1])
    step = trainer.step.lower(trainer.abstract_state, trainer.model.place(random_batch(config), size), np.float32(0))
    memory = step.compile().memory_analysis()
    assert trainer.estimate.peak_bytes == pytest.approx(
        memory.argument_size_in_bytes + memory.temp_size_in_bytes, rel=0.25
    )


def test_an_open_layout_shards_what_would_not_fit_and_stays_within_slices():
    model = replace(FULL.model, hidden_dim=4096, intermediate_dim=14336, num_heads=32, num_layers=16)
    slices = find_hardware("v5p-32")
    chosen = training_layout(update_rule_of(replace(FULL, model=model, steps=1)), slices, 32)
    assert chosen.tightest.free_bytes > 0
    assert mesh_of(chosen).data in (2, 4)
