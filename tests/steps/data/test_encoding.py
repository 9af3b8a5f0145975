"""How text becomes ids, under each common kind of tokenizer."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest
from tokenizers import Tokenizer

from executor.graph import Graph
from infra import InputError
from steps import Portion, tokenize_step
from steps.config.run_length import Windowing
from steps.core.batches.reading import held_out_windows, scored_tokens
from steps.data.tokens import shards
from steps.formats.text_encoding import TextEncoder
from steps.formats.tokens.token_reader import TokenCache
from steps.formats.tokens.tokenizer_files import require_tokenizer
from tests.support.corpus import documents, packed
from tests.support.tokenizer_kinds import KINDS, save_tokenizer


@pytest.fixture
def tokenize(tmp_path, monkeypatch):
    """Tokenize files of texts in this process, into many small parts."""
    monkeypatch.setattr(shards, "PART_TOKENS", 1000)
    monkeypatch.setattr(shards, "current_attempt", lambda: Mock(epoch=1))

    def run(tokenizer, *files, **options):
        for number, texts in enumerate(files):
            (tmp_path / f"{number}.jsonl").write_bytes(packed("a.jsonl", texts))
        step = tokenize_step("tokens", tmp_path / "*.jsonl", tokenizer=tokenizer, **options)
        node = Graph([step], f"{tmp_path}/outputs").by_step[step]
        node.hooks.check_inputs()
        step.fn(node.config)
        return TokenCache(node.path)

    return run


def all_ids(cache):
    return cache.read(0, len(cache))


@pytest.mark.parametrize("flagged", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_only_text_that_spells_a_special_token_is_encoded_otherwise_than_by_the_library(tmp_path, kind, flagged):
    folder = save_tokenizer(tmp_path, kind, flagged=flagged)
    encoder, library = TextEncoder(require_tokenizer(folder)), Tokenizer.from_file(f"{folder}/tokenizer.json")
    assert encoder.files.ids == library.get_vocab()
    for text in documents(20):
        assert encoder.encode_document(text) == library.encode(text).ids
    ids = encoder.encode_document("a </s> b <s> c</s>")
    assert not {0, 1} & set(ids)
    assert encoder.decode(ids).strip() == "a </s> b <s> c</s>"


def test_added_tokens_have_the_ids_that_the_library_gives_them(tmp_path):
    file = Path(save_tokenizer(tmp_path), "tokenizer.json")
    pipeline = json.loads(file.read_text())
    pipeline["added_tokens"] += [pipeline["added_tokens"][0] | {"id": 900 - n, "content": f"<{n}>"} for n in (1, 2)]
    file.write_text(json.dumps(pipeline))
    assert require_tokenizer(str(tmp_path)).ids == Tokenizer.from_file(str(file)).get_vocab()


@pytest.mark.parametrize("kind", KINDS)
def test_a_cache_knows_the_real_bytes_behind_each_document(tmp_path, tokenize, kind):
    texts = [*documents(40), "ﬁ  two   spaces ▁ ㈱", "   ", *documents(5, seed=1)]
    cache = tokenize(save_tokenizer(tmp_path / "tokenizer", kind), texts)
    ends = [index + 1 for index, token in enumerate(all_ids(cache)) if token == 0]
    sizes = [cache.text_bytes(start, cache.read(start, end)) for start, end in zip([0, *ends], ends, strict=False)]
    assert sizes == pytest.approx([len(text.encode()) for text in texts])
    assert any(Path(cache.path).glob("*.bytes")) == (kind != "bytes")

    tail = TokenCache(Portion(cache.path, start=(ends[20] - 1) / len(cache)))
    for cut in (Windowing(16), Windowing(32, overlap=5)):
        scored = sum(size for _, size in scored_tokens(held_out_windows(tail, cut, None), cut))
        assert scored == pytest.approx(len("".join(texts[21:]).encode()))


def test_damaged_byte_corrections_are_noticed(tmp_path, tokenize):
    cache = tokenize(save_tokenizer(tmp_path / "tokenizer", "unigram"), documents(3))
    next(Path(cache.path).glob("*.bytes")).write_bytes(b"")
    with pytest.raises(InputError, match="damaged"):
        cache.text_bytes(0, all_ids(cache))


@pytest.mark.parametrize("template", [None, "<s> $A </s>"])
@pytest.mark.parametrize("cap", [None, 45_000])
def test_each_document_has_one_begin_token_however_it_is_cut(tmp_path, tokenize, template, cap):
    tokenizer, long = save_tokenizer(tmp_path / "tokenizer", template=template), "a long text " * 6000
    cache = tokenize(tokenizer, ["one", long, "two"], ["4" + "42" * 9000], begin_token=True, max_tokens=cap)
    ids = all_ids(cache).tolist()
    assert (cache.vocabulary.begin, len(ids)) == ((1,), cap or len(long) + 6 + 9001 + 8)
    starts = [0, *(index + 1 for index, token in enumerate(ids[:-1]) if token == 0)]
    assert [index for index, token in enumerate(ids) if token == 1] == starts
    assert 1 not in all_ids(tokenize(tokenizer, ["one"], ["two"]))


@pytest.mark.parametrize(("token", "message"), [(None, "has no begin token"), ("</s>", "is its separator")])
def test_a_begin_token_that_cannot_be_had_is_refused(tmp_path, tokenize, token, message):
    with pytest.raises(InputError, match=message):
        tokenize(save_tokenizer(tmp_path / "tokenizer", bos_token=token), ["text"], begin_token=True)
