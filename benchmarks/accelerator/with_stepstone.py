"""The core's own step, with the kernels that pass their checks on this device."""

import json
import sys
import time
from typing import Any

import jax

from benchmarks.accelerator.shapes import SEPARATOR, WARMUP, Shape, batches
from steps import AdamConfig, Mixture, ModelConfig, TrainConfig, TrainerConfig
from steps.core.batches.inputs import to_batch
from steps.core.kernels.kernel_set import KernelSet
from steps.core.mesh.hosts import use_most_gpu_memory
from steps.core.model.parts import kernel_uses
from steps.core.update.trainer import Trainer
from steps.training.config import update_rule_of

use_most_gpu_memory()
shape, device = Shape(**json.loads(sys.argv[1])), jax.devices()[0]
if device.platform == "cpu" and not shape.is_small:
    sys.exit("JAX sees no GPU; install the extra cuda.")
routed: dict[str, Any] = {
    "num_experts": shape.experts,
    "num_experts_per_token": shape.top,
    "expert_intermediate_dim": shape.expert_mlp,
    "shared_expert_intermediate_dim": shape.mlp,
}
model = ModelConfig(
    vocab_size=shape.vocab,
    hidden_dim=shape.hidden,
    intermediate_dim=shape.mlp,
    num_layers=shape.layers,
    num_heads=shape.heads,
    num_kv_heads=shape.kv_heads,
    max_seq_len=shape.seq,
    **(routed if shape.experts else {}),
)
config = TrainConfig(
    model=model,
    data=Mixture(components={}),
    steps=100,
    batch_size=shape.batch,
    mp="params=float32,compute=bfloat16,output=bfloat16",
    optimizer=AdamConfig(learning_rate=1e-4, lr_schedule="constant", warmup=0),
    trainer=TrainerConfig(micro_batch_size=shape.batch, remat=False),
)
trainer = Trainer(update_rule_of(config), [device])
passed = trainer.model.transformer.kernels.fused
print(f"{model.parameters:,} parameters on {device.device_kind}; kernels that passed: {', '.join(passed) or 'none'}")
state, seconds, losses = trainer.initial_state(), [], []
for step, rows in enumerate(batches(shape), 1):
    began = time.perf_counter()
    batch = trainer.model.place(to_batch(list(rows), shape.seq, [SEPARATOR] * shape.batch), shape.batch)
    state, metrics = jax.block_until_ready(trainer.dispatch(state, batch, range(step, step + 1)))
    seconds.append(time.perf_counter() - began)
    losses.append(float(metrics.losses.main))
found: dict[str, Any] = {"seconds": seconds[WARMUP:], "losses": losses}
if peak := trainer.peak_flops_per_second:
    found["seconds_at_peak"] = 3 * model.flops_per_token * trainer.rule.length.batch_tokens / peak
wanted = KernelSet.all_for(device.platform)
if {use.kernel(wanted, "bfloat16") for use in kernel_uses(model)} & wanted.fused - passed:
    found["problem"] = "a kernel failed its check"
print(json.dumps(found))
