"""No host reads or holds a whole model: not to import it, to export it, or to commit its checkpoint."""

import json
import os
import sys
import tracemalloc
from dataclasses import replace
from unittest.mock import Mock

import jax
import numpy as np
import pytest
import safetensors.numpy

from executor.process.credentials import new_certificate
from infra import InputError
from infra.checksums import checksum
from infra.storage import open_file, store_for
from infra.storage.checked_writes import write_checked
from infra.storage.disk import DiskStore
from steps import DeltaNet, Lora
from steps.core.axes import by_name
from steps.core.inference.finished_model import model_on_one_device
from steps.core.loop.checkpoints import load
from steps.core.loop.shared_checksums import shares_of
from steps.core.loop.stored_weights import load_stored
from steps.core.model.huggingface.saving import save_weights
from steps.formats.checkpoint_files import check_checkpoints, read_listing
from steps.formats.huggingface.model_families import to_huggingface
from steps.weights.export import ExportConfig, _export
from tests.support.project import free_port
from tests.support.stored_models import WIDE, laid_out, random_values, write_run
from tests.support.training import DENSE, MOE

GPT2 = {"norm": "layer", "bias": True, "qkv_bias": True, "output_bias": False, "activation": "gelu_tanh"}
GPT2 |= {"tie_embeddings": True, "num_kv_heads": None}
NEXT = {"delta_net": DeltaNet(key_heads=2, value_heads=4, key_size=6, value_size=5), "delta_pattern": "DA"}
NEXT |= {"qk_norm": True, "zero_centered_gains": True, "attention_gate": True, "shared_expert_gate": True}
FAMILIES = {
    "granitemoeshared": MOE,  # One tensor has two matrices of all experts.
    "gpt_neox": replace(DENSE, parallel_residual=True, **GPT2),  # Queries, keys and values alternate by head.
    "gpt2": replace(DENSE, learned_positions=16, **GPT2),  # They are joined by columns.
    "qwen3_next": replace(MOE, **NEXT),  # It has convolutions, two stacks, and a tensor for each expert.
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def write(folder, config, family=None):
    model = laid_out(config)
    weights = random_values(model.weights)
    save_weights(str(folder), model.transformer, weights, to_huggingface(config, family))
    return weights


def peak_bytes_of(function):
    """It counts NumPy's arrays and Python's bytes, and not what is on a device."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("family", "prefix"),
    [("gpt_neox", "disk"), slow("granitemoeshared", "gcs"), slow("gpt2", "s3"), slow("qwen3_next", "disk")],
    indirect=["prefix"],
)
def test_each_device_gets_its_shard_of_joined_and_padded_weights(family, prefix, monkeypatch):
    monkeypatch.setattr("steps.core.model.huggingface.placing._BLOCK_BYTES", 900)
    config = FAMILIES[family]
    written = by_name(write(prefix, config, family))
    mesh = {"fsdp": 2, "expert": 2} if config.num_experts else {"fsdp": 4}
    model = laid_out(config, padded_vocab=70, tensor=2, **mesh)
    for name, weight in by_name(load_stored(prefix, model)).items():
        like = by_name(model.weights)[name]
        padding = [(0, size - used) for size, used in zip(like.shape, written[name].shape, strict=True)]
        assert weight.sharding == like.sharding
        assert np.array_equal(weight, np.pad(written[name], padding)), name


def test_a_truncated_file_is_refused_before_any_weight_is_read(tmp_path, monkeypatch):
    write(tmp_path, DENSE)
    os.truncate(file := tmp_path / "model.safetensors", file.stat().st_size - 1)
    monkeypatch.setattr("steps.formats.huggingface.tensor_files.TensorFiles.read", None)
    with pytest.raises(InputError, match="is truncated"):
        load_stored(str(tmp_path), laid_out(DENSE))


@pytest.fixture
def export(monkeypatch):
    monkeypatch.setattr("steps.core.mesh.hosts.start_jax", Mock())
    monkeypatch.setattr("steps.weights.export.adopt_credentials", Mock())
    return lambda run, folder, format="huggingface", ema=False: _export(ExportConfig(run, ema, format, folder))


def test_an_export_holds_less_than_one_stacked_weight(tmp_path, export, monkeypatch):
    monkeypatch.setattr("steps.formats.huggingface.tensor_files._FILE_BYTES", 10**7)
    weights = write_run(run := f"{tmp_path}/run", laid_out(WIDE, padded_vocab=64, fsdp=4, tensor=2))
    export(run, f"{tmp_path}/npz", "npz")  # It also imports what an export needs.
    assert peak_bytes_of(lambda: export(run, f"{tmp_path}/out")) < weights.blocks.feed_forward.up.nbytes / 2
    files = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    last = safetensors.numpy.load_file(tmp_path / "out" / files[name := "model.layers.15.mlp.up_proj.weight"])[name]
    assert len(set(files.values())) > 2
    assert np.array_equal(last, weights.blocks.feed_forward.up[15].T)
    assert np.array_equal(np.load(tmp_path / "npz/weights.npz")["embedding"], weights.embedding[:33])


@pytest.mark.parametrize(
    ("family", "prefix"),
    [slow("granitemoeshared", "disk"), slow("gpt_neox", "gcs"), slow("gpt2", "s3")],
    indirect=["prefix"],
)
def test_an_export_has_the_very_weights_that_loading_gives_also_of_an_adapter_on_an_adapter(family, prefix, export):
    config = FAMILIES[family]
    model = laid_out(config, padded_vocab=40, fsdp=2, tensor=2)
    write(f"{prefix}/base", config, family)
    write_run(f"{prefix}/first", model, Lora(rank=2, alpha=3), f"{prefix}/base")
    write_run(run := f"{prefix}/second", model, Lora(rank=3, targets=["up", "key"]), f"{prefix}/first", 1)
    export(run, f"{prefix}/merged")
    export(run, f"{prefix}/average", "npz", ema=True)
    with open_file(f"{prefix}/average/weights.npz", "rb") as file:
        average = dict(np.load(file))
    for is_average, found in (False, by_name(model_on_one_device(f"{prefix}/merged").weights)), (True, average):
        expected = by_name(model_on_one_device(run, average=is_average).weights)
        assert found.keys() == expected.keys()
        assert [name for name in found if not np.array_equal(found[name], expected[name])] == []


def test_a_file_that_does_not_read_back_is_not_left_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(DiskStore, "flush", lambda _, folder, names: os.truncate(f"{folder}/{names[0]}", 2))
    with pytest.raises(OSError, match="does not read back"), write_checked(f"{tmp_path}/file") as file:
        file.write(b"weights")
    assert not os.listdir(tmp_path)


def test_a_host_checks_the_files_that_it_wrote_unless_it_wrote_more_than_its_share():
    def files(*writers):
        return {f"state/ocdbt.process_{writer}/d/{number}": 100 for number, writer in enumerate(writers)}

    first, second = files(1, 0)
    assert shares_of(files(1, 0), 2) == [[second], [first]]
    assert [*map(len, shares_of(files(0, 0, 0, 0, 0, 0), 3))] == [2, 2, 2]


@pytest.mark.slow
def test_two_hosts_each_read_half_of_a_model_and_of_its_checkpoint(project, s3_bucket):
    tied = replace(WIDE, tie_embeddings=True)
    weights = write(folder := project.folder / "model", tied)
    tensors = safetensors.numpy.load_file(file := folder / "model.safetensors")
    tensors["lm_head.weight"] = weights.embedding.copy()
    safetensors.numpy.save_file(tensors, file)
    tensors["lm_head.weight"][-1] += 1  # Only the second host compares this row.
    (project.folder / "untied").mkdir()
    (project.folder / "untied/config.json").write_bytes((folder / "config.json").read_bytes())
    safetensors.numpy.save_file(tensors, project.folder / "untied/model.safetensors")
    (project.folder / "ours.pem").write_bytes(new_certificate())
    runs = [f"{project.folder}/run", f"{s3_bucket}/run"]
    command = [sys.executable, "-m", "tests.support.stored_models", f"127.0.0.1:{free_port()}"]
    hosts = [project.launch([*command, rank, *runs]) for rank in range(2)]
    size = file.stat().st_size
    for rank, host in enumerate(hosts):
        host.finish()
        found = json.loads((project.folder / f"{rank}.json").read_text())
        assert 0.45 * size < found["import"] < 0.55 * size
        assert found["peak"] < weights.blocks.feed_forward.up.nbytes / 2
        assert "tie_word_embeddings" in found["untied"]
        assert found["base"] == {file.name: checksum(file.read_bytes()), "config.json": found["base"]["config.json"]}
        assert all(0.3 * size < found[run] < 0.6 * size for run in runs)
        assert "the disk is gone" in found["failure"]
        assert found["commits"] == 2 * (rank == 0)
    for run in runs:
        listed = read_listing(checkpoint := f"{run}/checkpoints/step-0000001-epoch-1")
        assert listed["checksums"].keys() == store_for(run).sizes(checkpoint).keys() - {"files.json"}
        assert check_checkpoints(run, ["step-0000001-epoch-1"])[0] == []
    restored = load(f"{runs[0]}/checkpoints/step-0000001-epoch-1", {"weights": laid_out(tied).weights})["weights"]
    assert jax.tree.all(jax.tree.map(np.array_equal, restored, weights))
