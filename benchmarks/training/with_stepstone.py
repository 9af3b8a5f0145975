"""Through the real loop, with its data loading, document masks, router losses and metrics."""

import itertools
import json
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from infra import ResourceConfig
from steps import AdamConfig, Component, Mixture, ModelConfig, TrainConfig
from steps.core.mesh.hosts import start_jax
from steps.training.config import resolve


def model_of(shape: SimpleNamespace) -> ModelConfig:
    return ModelConfig(
        vocab_size=shape.vocab,
        hidden_dim=shape.hidden,
        intermediate_dim=shape.mlp,
        num_layers=shape.layers,
        num_heads=shape.heads,
        max_seq_len=shape.seq,
        num_experts=shape.experts,
        num_experts_per_token=shape.top,
        shared_expert_intermediate_dim=shape.shared,
    )


def main() -> None:
    shape = SimpleNamespace(**json.loads(sys.argv[1]))
    start_jax(ResourceConfig())
    from steps.core.loop.main_loop import Control, train

    with tempfile.TemporaryDirectory() as folder:
        # No separator occurs, so no attention is saved that the peers pay for.
        np.random.default_rng(0).integers(1, shape.vocab, 2**18).astype("<u2").tofile(f"{folder}/ids.bin")
        about = {"format": 1, "dtype": "<u2", "vocab_size": shape.vocab, "separator": 0, "tokenizer_digest": ""}
        Path(folder, "cache.json").write_text(json.dumps({**about, "shards": [{"file": "ids.bin", "tokens": 2**18}]}))
        config = TrainConfig(
            model=model_of(shape),
            data=Mixture(components={"random": Component(tokens=folder)}),
            steps=shape.warmup + shape.steps + 1,
            batch_size=shape.batch,
            optimizer=AdamConfig(learning_rate=1e-4, lr_schedule="constant", warmup=0),
            output_path=f"{folder}/run",
        )
        ends = []
        train(resolve(config), Control(progress=lambda step, row: ends.append(time.perf_counter())))
    print(json.dumps([after - before for before, after in itertools.pairwise(ends[shape.warmup - 1 : -1])]))


if __name__ == "__main__":
    main()
