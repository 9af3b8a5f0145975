"""exp4021's full-size model takes one step on this machine, at a batch of one sequence.

./run -m benchmarks.full_size
"""

import math
from dataclasses import replace

import jax
import numpy as np

from experiments.exp4021 import FULL
from steps.core.batches.inputs import to_batch
from steps.core.update.trainer import Trainer
from steps.training.config import update_rule_of

config, model = replace(FULL, batch_size=1, steps=1), FULL.model
trainer = Trainer(update_rule_of(config), jax.devices()[:1])
ids = np.random.default_rng(0).integers(model.vocab_size, size=model.max_seq_len + 1)
batch = trainer.model.place(to_batch([ids], model.max_seq_len, [-1]), 1)
_, metrics = trainer.step(trainer.initial_state(), batch, np.float32(1e-3))
print(f"loss {metrics.losses.main:.3f}, where a uniform guess has {math.log(model.vocab_size):.3f}")
print(f"gradient norm {metrics.grad_norm:.3f}")
