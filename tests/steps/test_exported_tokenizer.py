"""transformers gives the training ids with an exported tokenizer. Nothing here needs PyTorch."""

import json

import pytest
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from steps.formats.text_encoding import TextEncoder
from steps.formats.tokens.tokenizer_files import require_tokenizer
from steps.weights.exported_tokenizer import write_tokenizer
from tests.support.corpus import documents
from tests.support.tokenizer_kinds import KINDS, save_tokenizer

transformers = pytest.importorskip("transformers")
TEXTS = [*documents(5), " a space first", "e\u0301 42"]


def export(folder, target, begin, model_type, **options):
    files = require_tokenizer(folder)
    write_tokenizer(files, begin, model_type, str(target))
    (target / "config.json").write_text(json.dumps({"model_type": model_type}))
    theirs = transformers.AutoTokenizer.from_pretrained(target, **options)
    assert theirs(TEXTS).input_ids == [TextEncoder(files, begin).encode_document(text) for text in TEXTS]
    return theirs


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "mixtral"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_ids_do_not_depend_on_the_family_or_the_class_that_was_named(tmp_path, kind, model_type):
    folder = save_tokenizer(tmp_path / "in", kind, tokenizer_class="LlamaTokenizer", chat_template="{{ 1 }}")
    assert export(folder, tmp_path / "out", (), model_type).chat_template == "{{ 1 }}"


@pytest.mark.parametrize("begin", [(), (1,)])
@pytest.mark.parametrize("template", [None, "<s> $A", "<s> $A </s>", "$A </s>"])
def test_a_text_begins_as_in_training_and_nothing_follows_it(tmp_path, template, begin):
    folder = save_tokenizer(tmp_path / "in", template=template, add_bos_token=not begin, add_eos_token=True)
    export(folder, tmp_path / "out", begin, "llama")
    assert TextEncoder.of_model(f"{tmp_path}/out").begin == list(begin)


def test_qwens_own_pipeline_needs_no_code_and_another_loads_with_its_code_too(tmp_path, monkeypatch):
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", f"{tmp_path}/modules")
    folder = save_tokenizer(tmp_path / "in")
    export(folder, tmp_path / "other", (), "qwen2", trust_remote_code=True)

    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    split = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.save(f"{folder}/tokenizer.json")
    export(folder, tmp_path / "own", (), "qwen2")
    assert not any((tmp_path / "own").glob("*.py"))


def test_gpt2_keeps_the_special_tokens_that_its_class_supplied(tmp_path):
    from tokenizers import Tokenizer

    folder = save_tokenizer(tmp_path / "in", tokenizer_class="GPT2Tokenizer")
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(f"{folder}/tokenizer.json")
    (tmp_path / "in/tokenizer_config.json").write_text('{"model_max_length": 1024}')
    theirs = export(folder, tmp_path / "out", (), "gpt2")
    assert theirs.bos_token == theirs.unk_token == "<|endoftext|>"
