"""Stored runs with random weights, which take no training. As a program, it is one of two hosts that count their reads."""

import json
import math
import sys
import tracemalloc
from dataclasses import fields, replace
from pathlib import Path
from unittest.mock import patch

import jax
import numpy as np

from infra import InputError, ResourceConfig
from infra.checksums import checksum_of_file
from infra.storage import store_for
from infra.storage.disk import DiskStore
from steps import CheckpointConfig, ModelConfig
from steps.config.mesh import MeshShape
from steps.config.precision import Precision
from steps.config.run_length import TrainingSize
from steps.core.kernels.kernel_set import KernelSet
from steps.core.loop.checkpoints import Checkpoints, Saved
from steps.core.loop.shared_checksums import checksums_among
from steps.core.loop.stored_weights import load_stored
from steps.core.mesh.hosts import start_jax, wait_for_all_hosts
from steps.core.model.adapter import declare_adapter
from steps.core.model.sharded import ShardedModel
from steps.core.model.transformer import Transformer
from steps.formats.run_result import HeldOutText, RunResult, write_result
from steps.formats.stored_adapter import StoredAdapter, _digest_of
from tests.support.training import DENSE

WIDE = replace(DENSE, hidden_dim=128, intermediate_dim=1024, num_layers=16)  # It has 28 MB.


def laid_out(config, padded_vocab=None, **mesh):
    shape = MeshShape(**mesh)
    transformer = Transformer(config, Precision.parse("float32"), KernelSet("cpu"))
    return ShardedModel(transformer, shape, jax.devices()[: math.prod(shape)], padded_vocab or config.vocab_size, 1)


def random_values(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda like: rng.random(like.shape, np.float32) - 0.5, shapes)


def save(run, state, commit=lambda step, kept: None):
    checkpoints = Checkpoints(run, CheckpointConfig(), 1, [], commit)
    checkpoints.save(Saved(1, state, b"", {}), for_good=False, requested=())
    checkpoints.wait()
    return checkpoints.kept


def write_run(run, model, lora=None, base=None, base_step=None):
    """Write a finished run of one step, and return its weights. An adapter's run has an average too."""
    adapter = None
    if lora:
        declared = declare_adapter(model.transformer.params, lora)
        shardings = model.replicated
        state = {"weights": random_values(declared), "average": random_values(declared, 1)}
        digest = _digest_of(base, base_step, store_for(base).checksums)
        adapter = StoredAdapter(lora, base, f"../{base.rpartition('/')[2]}", base_step, digest, "bfloat16")
    else:
        state = {"weights": random_values(model.weights)}
        shardings = jax.tree.map(lambda like: like.sharding, model.weights)
    result = RunResult(
        folder=run,
        outcome="success",
        step=1,
        metrics={},
        size=TrainingSize(*[1] * len(fields(TrainingSize))),
        seed=0,
        held_out=HeldOutText({}, None, 16, 0),
        tokenizer_digest="test",
        checkpoint_names=save(run, {part: jax.device_put(each, shardings) for part, each in state.items()}),
        model_fields={each.name: getattr(model.config, each.name) for each in fields(ModelConfig)},
        has_own_block=False,
        begin=(),
        hardware=(),
        adapter=adapter,
    )
    write_result(result)
    return state["weights"]


def _bytes_read():
    """Count what this process has read from files, by whichever library."""
    return int(Path("/proc/self/io").read_text().split()[1])


@patch("steps.core.model.huggingface.placing._BLOCK_BYTES", 2**19)
def _as_host(address, rank, runs):
    jax.config.update("jax_num_cpu_devices", 2)
    start_jax(ResourceConfig(), coordinator=address, hosts=2, rank=rank, certificate=Path("ours.pem").read_bytes())
    model, found, commits = laid_out(replace(WIDE, tie_embeddings=True), fsdp=4), {}, []
    try:
        load_stored("untied", model)
    except InputError as error:
        found["untied"] = str(error)
    before = _bytes_read()
    weights = load_stored("model", model)
    found["import"] = _bytes_read() - before
    tracemalloc.start()
    load_stored("model", model)
    found["peak"] = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    found["base"] = checksums_among(jax.devices(), "model", ["model.safetensors", "config.json", "absent"])

    def counting(file):
        value = checksum_of_file(file)
        sizes.append(file.tell())
        return value

    for run in runs:
        sizes = []
        with (
            patch("infra.storage.disk.checksum_of_file", counting),
            patch("infra.storage.s3.checksum_of_file", counting),
        ):
            save(run, {"weights": weights}, lambda step, kept: commits.append(step))
        found[run] = sum(sizes)
    try:
        with patch.object(DiskStore, "flush", side_effect=OSError("the disk is gone") if rank else None):
            save(f"{runs[0]}-failing", {"weights": weights.final_norm}, lambda step, kept: commits.append(step))
    except OSError as error:
        found["failure"] = str(error)
    Path(f"{rank}.json").write_text(json.dumps(found | {"commits": len(commits)}))
    wait_for_all_hosts()


if __name__ == "__main__":
    _as_host(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
