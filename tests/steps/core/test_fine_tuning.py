"""Import, fine-tune and export in this process: what must be kept, and what must be caught."""

import json
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock, patch

import jax
import numpy as np
import pytest
import safetensors.numpy

from executor.graph import Graph
from infra import InputError
from steps import (
    AdamConfig,
    Chat,
    Component,
    Mixture,
    branch_step,
    export_step,
    text_mixture,
    tokenize_step,
    train_step,
)
from steps.core.inference.finished_model import model_on_one_device
from steps.core.model.huggingface.saving import save_weights
from steps.core.update.trainer import Trainer
from steps.formats.huggingface.model_families import to_huggingface
from steps.formats.huggingface.model_settings import stop_ids
from steps.formats.text_encoding import TextEncoder
from steps.formats.tokens.token_reader import TokenCache, check_caches
from steps.formats.tokens.tokenizer_files import require_tokenizer
from steps.training.config import update_rule_of
from tests.support.corpus import documents, packed
from tests.support.tokenizer_kinds import save_tokenizer
from tests.support.training import DENSE, Runner, tiny_config

MODEL = replace(DENSE, vocab_size=320, num_layers=1)
IDS = {"bos_token_id": 1, "eos_token_id": [5, 0], "pad_token_id": 2}
EXTRAS = ("chat_template.jinja", "additional_chat_templates/tools.jinja", "special_tokens_map.json", "merges.txt")


@pytest.fixture(scope="module")
def model_and_weights():
    trainer = Trainer(update_rule_of(tiny_config(MODEL)), jax.devices()[:1])
    return trainer.model.transformer, trainer.initial_state().weights


@pytest.fixture
def start(tmp_path, model_and_weights, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("steps.core.mesh.hosts.start_jax", lambda _: None)
    monkeypatch.setattr("steps.data.tokens.shards.current_attempt", lambda: Mock(epoch=1))
    Path("text.jsonl").write_bytes(packed("a.jsonl", documents(30)))
    about = to_huggingface(replace(MODEL, max_seq_len=256)) | IDS
    save_weights(save_tokenizer(folder := tmp_path / "start", template="<s> $A"), *model_and_weights, about)
    return folder


def tuning(data, **changes):
    return train_step("tuned", tiny_config(MODEL, data, **{"steps": 1, "initial_weights": "start"} | changes))


def node_of(step):
    return Graph([step], f"{Path.cwd()}/outputs").by_step[step]


def warnings_of(step):
    return "\n".join(node_of(step).hooks.describe_work()["warnings"])


@patch("steps.weights.export.adopt_credentials", Mock())  # The steps run here, and not in a worker.
def make(step):
    for node in Graph([step], f"{Path.cwd()}/outputs").nodes:
        if hasattr(node.config, "optimizer"):
            Runner(node.config, node.path).run()
        else:
            node.step.fn(node.config)
    return Path(node.path)


@pytest.mark.slow
def test_an_export_keeps_what_came_in_through_a_branch_too(start):
    (start / "generation_config.json").write_text(json.dumps({"eos_token_id": 7, "temperature": 0.6}))
    for name in EXTRAS:
        (start / name).parent.mkdir(exist_ok=True)
        (start / name).write_text(json.dumps({"file": name}))
    run = tuning(text_mixture("text.jsonl", tokenizer="start", begin_token=True))
    branch = branch_step("again", run, weights_only=True)
    exported = make(export_step("export", branch))
    config, generation = (json.loads((exported / f"{name}config.json").read_text()) for name in ("", "generation_"))
    assert {key: config[key] for key in IDS} == IDS
    assert config["max_position_embeddings"] == 256
    assert generation == {"bos_token_id": 1, "eos_token_id": [7, 0], "temperature": 0.6}
    assert all((exported / name).read_text() == (start / name).read_text() for name in EXTRAS)
    for folder in (str(exported), node_of(branch).path):
        assert (TextEncoder.of_model(folder).begin, set(stop_ids(folder, 0))) == ([1], {0, 5, 7})
    assert "begin token" in warnings_of(
        branch_step("plain", run, {"data": text_mixture("text.jsonl", tokenizer=run)}, weights_only=True)
    )


def test_a_first_plan_catches_another_tokenizer_or_begin_rule(start):
    def data(tokenizer="start", **options):
        return text_mixture("text.jsonl", tokenizer=tokenizer, **options)

    assert "tokenize" not in warnings_of(tuning(data(begin_token=True)))
    for attempt in (node_of(tuning(data())).hooks.check_inputs, lambda: make(tuning(data()))):
        with pytest.raises(InputError, match="tokenize with begin_token=True"):
            attempt()
    node_of(stated := tuning(replace(data(), drops_begin_token=True))).hooks.check_inputs()
    assert node_of(stated).path == node_of(tuning(data())).path
    assert "trains its own" in warnings_of(tuning(text_mixture("text.jsonl", 300)))

    other = tuning(data(save_tokenizer(Path.cwd() / "other", "sentencepiece")))
    assert "another tokenizer" in warnings_of(other)
    for attempt in (node_of(other).hooks.check_inputs, lambda: make(other)):
        with pytest.raises(InputError, match="another tokenizer"):
            attempt()

    spaced = data(save_tokenizer(Path.cwd() / "spaced", "spaced bytes"), begin_token=True)
    assert "differs from that of its starting weights in pre_tokenizer" in warnings_of(tuning(spaced))
    parts = {str(begins): Component(tokens=data(begin_token=begins).validation["text"]) for begins in (True, False)}
    assert "True has a begin token" in warnings_of(tuning(Mixture(components=parts), initial_weights=None))


def test_a_model_may_lack_the_special_tokens_that_end_its_tokenizer(start):
    files = require_tokenizer("start")
    tokenizer, size = files.load(), len(files.ids)
    tokenizer.add_special_tokens(["<image>"])
    tokenizer.save("start/tokenizer.json")
    Path("text.jsonl").write_text(json.dumps({"text": "an <image>", "prompt": "an <image>", "completion": "b"}))
    chat = Chat(template="{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}")
    with patch("steps.data.tokens.chat_shards.current_attempt", lambda: Mock(epoch=1), create=True):
        steps = [tokenize_step("tokens", "text.jsonl", tokenizer="start", format=each) for each in (None, chat)]
        text, conversations = (TokenCache(str(make(step))) for step in steps)
    check_caches([text], size, digest := text.vocabulary.tokenizer_digest)
    with pytest.raises(InputError, match="raise vocab_size"):
        check_caches([text], size - 1, digest)
    with pytest.raises(InputError, match=f"holds the special token {size}"):
        check_caches([conversations], size, digest)


def test_a_branch_is_warned_of_a_new_tokenizer_but_not_of_the_same_one_declared_again(start):
    parent = tuning(text_mixture("text.jsonl", 300), initial_weights=None, optimizer=AdamConfig(warmup=0))

    def branch(data):
        return warnings_of(branch_step("branch", parent, {"data": data}, weights_only=True))

    assert branch(text_mixture("text.jsonl", 300)) == branch(text_mixture("text.jsonl", tokenizer=parent)) == ""
    assert "trains its own" in branch(text_mixture("text.jsonl", 301))


def test_an_output_layer_that_the_config_calls_tied_is_not_dropped(start):
    config = json.loads((start / "config.json").read_text())
    (start / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    with pytest.raises(InputError, match="tie_word_embeddings"):
        model_on_one_device(str(start))
    tensors = safetensors.numpy.load_file(file := start / "model.safetensors")
    safetensors.numpy.save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}, file)
    assert np.array_equal(model_on_one_device(str(start)).weights.embedding, tensors["model.embed_tokens.weight"])
