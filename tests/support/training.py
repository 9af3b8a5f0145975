"""Tiny models, and token caches written straight from the format's description."""

import json
import math
from dataclasses import replace

import numpy as np

from executor.graph import Graph
from infra.storage import store_for
from steps import AdamConfig, Component, EvalConfig, Mixture, ModelConfig, RelativePositions, TrainConfig, TrainerConfig
from steps.config.resolved_run import RunData
from steps.config.run_length import Inherited, RunLength
from steps.formats.run_encoding import keep_encoding
from steps.training.config import resolve
from steps.training.replay import after_replay, train_after_replay

DENSE = ModelConfig(
    vocab_size=33,
    hidden_dim=32,
    intermediate_dim=48,
    num_layers=2,
    num_heads=4,
    num_kv_heads=2,
    max_seq_len=16,
    initializer_std=0.1,
)
MOE = replace(DENSE, num_experts=4, shared_expert_intermediate_dim=16)
UNIT = replace(
    DENSE,
    num_kv_heads=4,
    norm="layer",
    embedding_norm=True,
    activation="relu",
    bias=True,
    relative_positions=RelativePositions(frequencies=12, max_period=40),
    residual_alpha="mean",
    unit_scale=True,
)


def write_cache(folder, ids, vocab_size=33, shards=2):
    """Id 0 is the separator, and every other stands for two bytes."""
    store, parts = store_for(str(folder)), np.array_split(np.asarray(ids, "<u2"), shards)
    for number, part in enumerate(parts):
        store.write(f"{folder}/{number}.bin", part.tobytes())
    store.write(f"{folder}/token_bytes.bin", np.array([0] + [2] * (vocab_size - 1), "<u2").tobytes())
    about = {"format": 1, "dtype": "<u2", "vocab_size": vocab_size, "separator": 0, "tokenizer_digest": "test"}
    about["shards"] = [{"file": f"{number}.bin", "tokens": len(part)} for number, part in enumerate(parts)]
    store.write(f"{folder}/cache.json", json.dumps(about).encode())
    return str(folder)


def counting_mixture(folder):
    """Counting modulo 33 with an occasional jump, which a model learns in a few steps."""
    rng = np.random.default_rng(0)
    ids = np.cumsum(np.where(rng.random(9000) < 0.1, rng.integers(0, 33, 9000), 1)) % 33
    return Mixture(
        components={"counting": Component(tokens=write_cache(f"{folder}/train", ids[:8800]))},
        validation={"held": write_cache(f"{folder}/held", ids[8800:])},
    )


def tiny_config(model=DENSE, data=None, *, trainer=None, **changes):
    """The statistics of the layers make a tiny step a third slower to compile, so only some tests ask for them."""
    config = TrainConfig(
        model=model,
        data=data,
        steps=10,
        batch_size=8,
        optimizer=AdamConfig(learning_rate=1e-2, warmup=2),
        trainer=TrainerConfig(**{"z_loss_weight": 1e-2, "layer_statistics": False, **(trainer or {})}),
        eval=EvalConfig(steps_per_eval=5),
    )
    return replace(config, **changes)


def training_data(mixture, windowing, batch_size, seed, ramp=None):
    from steps.core.batches.reading import TrainingData

    return TrainingData(RunData(mixture, RunLength(1, batch_size, ramp, windowing, Inherited()), seed))


def hooks_of(step, prefix="/prefix"):
    return Graph([step], str(prefix)).by_step[step].hooks


class Runner:
    """Stands where the executor would: it remembers what was committed."""

    def __init__(self, config, folder, held=()):
        self.config, self.folder, self.kept, self.epoch, self.held = config, str(folder), [], 0, set(held)

    def run(self, stop_after=math.inf, **settings):
        from steps.core.loop.main_loop import Control

        self.epoch += 1
        self.seen = []
        run = resolve(replace(self.config, output_path=self.folder, trainer=replace(self.config.trainer, **settings)))
        stop = lambda: max(self.seen, default=0) >= stop_after  # noqa: E731
        control = Control(
            self.epoch, self.kept, self.commit, stop, lambda step, _: self.seen.append(step), self.held.copy
        )
        return train_after_replay(
            run, replace(control, before_result=lambda: keep_encoding(after_replay(run))), control.progress
        )

    def commit(self, step, kept):
        self.kept = kept

    @property
    def result(self):
        return json.loads(store_for(self.folder).read(f"{self.folder}/result.json"))


def read_metrics(folder):
    return [json.loads(line) for line in (store_for(str(folder)).read(f"{folder}/metrics.jsonl") or b"").splitlines()]


def losses(folder):
    return [row["train/loss"] for row in read_metrics(folder)]
