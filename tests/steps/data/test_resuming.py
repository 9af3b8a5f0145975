"""A data step gives the same files however it was interrupted, and a later step reads only those."""

import json
import shutil
from pathlib import Path

import pytest

from executor import InputError
from executor.records.state import Result, State, update_state
from steps import Chat, Source, bpe_step, dedup_step, filter_step, tokenize_step
from steps.data.shard_map import ShardMap
from steps.data.sources.files import list_files
from tests.support.corpus import documents, write_tokenizer

CHAT = Chat(template="{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}")
STEPS = {
    "filter": (lambda: filter_step("kept", "a.jsonl", keep=len), ["part-*"]),
    "dedup": (lambda: dedup_step("unique", "a.jsonl"), ["progress/keys-*-*", "progress/repeats-*-*"]),
    "tokens": (lambda: tokenize_step("t", "a.jsonl", tokenizer="tokenizer"), ["*.crc32c", "shard-*.bin"]),
    "chat": (lambda: tokenize_step("c", "a.jsonl", tokenizer="tokenizer", format=CHAT), ["*.marks", "shard-*.bin"]),
}


def files_of(folder):
    return {file.name: file.read_bytes() for file in Path(folder).glob("[!.]*")}


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    write_tokenizer(tmp_path / "tokenizer")
    records = [{"text": text, "prompt": "Go.", "completion": text} for text in documents(30) * 2]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    monkeypatch.setattr("steps.data.shard_map.SHARD_BYTES", 5000)
    monkeypatch.setattr("steps.data.curation.passes._WANTED_SHARDS", 3)
    monkeypatch.setattr("steps.data.tokens.shards.PART_TOKENS", 300)


@pytest.mark.parametrize("kind", STEPS)
@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:-4])])
@pytest.mark.slow
def test_a_shard_whose_file_is_gone_or_cut_short_is_redone(make, monkeypatch, capsys, kind, damage):
    step, patterns = STEPS[kind]
    expected = files_of(folder := Path(make(step())))
    for pattern in patterns:
        with monkeypatch.context() as unfinished:
            unfinished.setattr(ShardMap, "finish", lambda self: None)
            make(step())
        damage(min(folder.glob(pattern)))
        assert files_of(make(step())) == expected
        assert "redoing 1 shard " in capsys.readouterr().out


def test_progress_without_sizes_resumes_if_its_parts_are_whole(make, monkeypatch, capsys):
    monkeypatch.setattr(ShardMap, "finish", lambda self: None)
    folder = Path(make(step := STEPS["filter"][0]()))
    for file in folder.glob("progress/*.done"):
        file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "sizes"}))
    whole = (part := min(folder.glob("part-*"))).read_bytes()
    part.write_bytes(whole[:-4])
    make(step)
    assert (part.read_bytes(), "redoing 1 shard " in capsys.readouterr().out) == (whole, True)


def test_outputs_do_not_depend_on_the_prefix(make, job):
    kept = filter_step("kept", "a.jsonl", keep=len)
    step = tokenize_step("t", kept, tokenizer=bpe_step("bpe", kept, vocab_size=300))
    expected, job.prefix = files_of(make(step)), f"{job.prefix}-elsewhere"
    assert files_of(make(step)) == expected


@pytest.mark.slow
def test_forced_and_resumed_runs_give_the_same_bytes(project):
    project.write("""
        from steps import tokenize_step
        def stopping(config):
            from steps.data.tokens import shards
            def write_part(*arguments, write=shards.write_part):
                if arguments[1].endswith("2"):
                    begin({"name": "third"})
                return write(*arguments)
            shards.PART_TOKENS, shards.write_part = 300, write_part
            tokens.fn(config)
        tokens = tokenize_step("t", "a.jsonl", tokenizer="tokenizer")
        executor_main([replace(tokens, fn=stopping)])
    """)
    project.start_held("third").kill_everything()
    project.let_go("third")
    resumed = project.run()
    assert "tokens of an earlier attempt" in resumed.text
    expected = files_of(resumed["t"]["output_path"])
    assert files_of(project.run("--force", "t")["t"]["output_path"]) == expected


def test_a_finished_steps_folder_gives_only_the_files_in_its_record(tmp_path):
    folder, outputs = tmp_path / "step", {"a.txt": 1, "dropped.json.1a2b3c4d.tmp": 1, "link": 1}
    update_state(str(folder), lambda _: State("step", "", result=Result("id", "success", 0, 0, outputs, {})))
    for name in ("a.txt", "dropped.json.1a2b3c4d.tmp"):
        (folder / name).write_text("x")
    (tmp_path / "more").mkdir()
    (tmp_path / "more/b.txt").write_text("x")
    (folder / "link").symlink_to(tmp_path / "more")
    names = [Path(file.url).name for file in list_files(Source((str(folder),)))]
    assert names == ["a.txt", "b.txt"]
    (folder / "inner").mkdir()
    shutil.copy(folder / "a.txt", folder / "inner/copy.txt")
    for place in ("", "/inner", "/**/*.txt", "/inner/copy.txt"):
        with pytest.raises(InputError, match=r"copy\.txt is not in the record of step"):
            list_files(Source((f"{folder}{place}",)))
