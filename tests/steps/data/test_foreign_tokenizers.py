"""Converted tokenizers give the ids that their own libraries give."""

import base64
import json

import pytest
from tokenizers import Tokenizer

from executor import InputError
from executor.graph import Graph
from steps.data.tokens.foreign_tokenizers import Foreign, converted_tokenizer_step, count_ids
from steps.formats.text_encoding import TextEncoder
from steps.formats.tokens.tokenizer_files import QWEN_WORDS
from tests.support.corpus import documents, tokenizer_files

TEXTS = [*documents(30, seed=9), "Unseen 🙂 text,  with   spaces\tand 1234."]


def converted(folder, kind, *names):
    foreign = Foreign(kind, tuple(str(folder / name) for name in names))
    step = converted_tokenizer_step(foreign)
    step.fn((node := Graph([step], str(folder)).by_step[step]).config)
    encoder = TextEncoder.of_model(node.path)
    assert count_ids(foreign) == len(encoder.files.ids)
    assert [encoder.decode(encoder.encode_document(text)) for text in TEXTS] == TEXTS
    return [encoder.encode_document(text) for text in TEXTS], encoder.files.separator


def test_qwens(tmp_path):
    import tiktoken
    from tiktoken._educational import bpe_train

    ranks = bpe_train("\n".join(documents(20)), 300, QWEN_WORDS, visualise=None)
    (tmp_path / "qwen.tiktoken").write_text("".join(f"{base64.b64encode(t).decode()} {n}\n" for t, n in ranks.items()))
    theirs = tiktoken.Encoding("qwen", pat_str=QWEN_WORDS, mergeable_ranks=ranks, special_tokens={})
    assert converted(tmp_path, "qwen", "qwen.tiktoken") == (theirs.encode_batch(TEXTS), 300 + 207)


def test_aquilas(tmp_path):
    theirs = Tokenizer.from_str(tokenizer_files()["tokenizer.json"].decode())
    theirs.model.save(str(tmp_path))
    (tmp_path / "special.txt").write_bytes(b"[CLS]\r\n</s>\r\n")
    ids = [each.ids for each in theirs.encode_batch(TEXTS)]
    assert converted(tmp_path, "bpe", "vocab.json", "merges.txt", "special.txt") == (ids, theirs.get_vocab_size() + 1)


def test_llama_2s(tmp_path):
    import sentencepiece

    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "vocab_size": 330}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(documents(99)), model_prefix=f"{tmp_path}/t", remove_extra_whitespaces=False, **settings
    )
    theirs = sentencepiece.SentencePieceProcessor(f"{tmp_path}/t.model")
    assert converted(tmp_path, "sentencepiece", "t.model") == (theirs.encode(TEXTS, add_bos=True), theirs.eos_id())


@pytest.mark.parametrize("kind", ["qwen", "sentencepiece"])
def test_another_file_is_a_plain_error(tmp_path, kind):
    (tmp_path / "file").write_text(json.dumps({"not": "a tokenizer"}))
    with pytest.raises(InputError, match="cannot be read"):
        count_ids(Foreign(kind, (str(tmp_path / "file"),)))
