"""A plan finds the outputs that an earlier release got wrong, and leaves its other outputs cached."""

import io
import json
import lzma
from pathlib import Path

import pytest

from executor import ExecutorStep
from executor.graph import Graph
from steps import Source, Task, bpe_step, decontaminate_step, dedup_step, map_step, tokenize_step
from tests.support.corpus import documents, packed

RAW = ExecutorStep("raw", print, {})
RECORD = b'{"text": "a", "body": "A"}\n'


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def doubt(step, files):
    """Give steps their files, and ask whether an earlier release's output of `step` is in doubt."""
    graph = Graph([step], f"{Path.cwd()}/outputs")
    for (owner, name), data in files.items():
        Path(graph.by_step[owner].path).mkdir(parents=True, exist_ok=True)
        Path(graph.by_step[owner].path, name).write_bytes(data)
    return graph.by_step[step].hooks.check_earlier_output()


def tokens(source):
    return tokenize_step("tokens", source, tokenizer=ExecutorStep("tokenizer", print, {}))


@pytest.mark.parametrize(
    "reader", [tokens, lambda raw: dedup_step("a", raw), lambda raw: bpe_step("a", raw, vocab_size=300)]
)
def test_a_note_in_a_steps_folder_was_read_as_a_document(reader):
    assert doubt(reader(RAW), {}) is None
    assert doubt(reader(RAW), {(RAW, "a.jsonl"): RECORD, (RAW, "_SUCCESS"): b""}) is None
    assert "README.md as a document" in doubt(reader(RAW), {(RAW, "README.md"): b"About"})
    assert "log.txt beside records" in doubt(reader(RAW), {(RAW, "log.txt"): b"Done"})
    assert doubt(reader(RAW / "a.jsonl"), {}) is None


@pytest.mark.parametrize("names", [["a.jsonl", "b.jsonl"], ["README.md", "a.jsonl"]])
def test_a_token_cache_shows_what_it_read_of_a_remote_folder(names):
    step = tokens(Source("hf://datasets/a/b", revision="c"))
    listed = json.dumps({"files": [{"url": f"hf://datasets/a/b@c/{name}"} for name in names]})
    assert bool(doubt(step, {(step, "sources.json"): listed.encode()})) == ("README.md" in names)


@pytest.mark.parametrize("layout", ["a", "aba", "aeb", "ab0", "a0b", "ab0a0", "a?b", "abx"])
def test_an_xz_file_is_in_doubt_just_if_pythons_reader_stops_early(layout):
    a, b = (packed("a.jsonl.xz", documents(count)) for count in (90, 1))
    parts = {"a": a, "b": b, "e": lzma.compress(b""), "0": bytes(2**17), "?": b"????", "x": b"?" + b[1:]}
    data = b"".join(parts[each] for each in layout)
    whole = sum(len(lzma.decompress(parts[each.replace("x", "b")])) for each in layout if each in "abx")
    with lzma.open(io.BytesIO(data)) as file:
        stops_early = len(file.read(whole)) < whole
    assert stops_early == (layout not in ("a", "aba", "aeb", "ab0"))
    assert bool(doubt(tokens(RAW), {(RAW, "a.jsonl.xz"): data})) == stops_early


def test_the_raw_field_of_mapped_records_is_in_doubt_until_a_field_is_named():
    mapped = map_step("mapped", Source(RAW, "body"), dict)
    assert doubt(tokens(mapped), {(mapped, "part-0.jsonl"): b'{"body": "A"}'}) is None
    assert "also have 'text'" in doubt(tokens(mapped), {(mapped, "part-0.jsonl"): RECORD})
    assert doubt(tokens(Source(mapped, "body")), {}) is None
    assert doubt(map_step("again", mapped, dict), {}) is None


@pytest.mark.parametrize("query", ["Who won?", "Q: Who won?", "谁赢了"])
def test_decontamination_is_in_doubt_if_a_steps_task_was_misread(query):
    step = decontaminate_step("clean", RAW / "a.jsonl", Task(RAW / "task.jsonl"))
    item = json.dumps({"query": query, "choices": ["we", "they"], "gold": 0})
    assert bool(doubt(step, {(RAW, "task.jsonl"): item.encode()})) == (query != "Who won?")
