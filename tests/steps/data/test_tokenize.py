import json
import re
import threading
from collections import Counter

import pytest
from tokenizers import Tokenizer

from steps.formats.tokens.token_reader import TokenCache
from tests.support.corpus import documents, expected_ids, ids_in, packed, write_tokenizer
from tests.support.project import output
from tests.support.web import Site

# Small shards and parts, in the worker, so that a little text has many of both.
SMALL = """
from steps import *
def shrunk(step):
    def run(config):
        from steps.data import shard_map
        from steps.data.tokens import shards
        shard_map.SHARD_BYTES, shards.PART_TOKENS, shards._BATCH_CHARACTERS = 5000, 2000, 2000
        step.fn(config)
    return replace(step, fn=run)
"""


@pytest.fixture
def tokenizer(tmp_path):
    return write_tokenizer(tmp_path / "tokenizer")


def write_files(folder, counts):
    (folder / "data").mkdir()
    texts = [documents(count, seed) for seed, count in enumerate(counts)]
    for number, part in enumerate(texts):
        (folder / f"data/{number}.jsonl").write_bytes(packed("a.jsonl", part))
    return [text for part in texts for text in part]


@pytest.mark.slow
def test_the_tokens_are_the_librarys_for_any_number_of_workers(anywhere, tokenizer):
    texts = write_files(anywhere.folder, [200, 3, 150, 0, 1])
    anywhere.write(
        SMALL
        + "executor_main([shrunk(tokenize_step(f'w{n}', 'data', tokenizer='tokenizer', workers=n)) for n in (1, 3)])"
    )
    run = anywhere.run()
    assert ids_in(run["w1"]) == ids_in(run["w3"]) == expected_ids(tokenizer, texts)
    assert "3.jsonl holds no document" in run.text
    (anywhere.folder / "tokenizer/README.md").write_text("This moves no path.")
    assert set(anywhere.plan().states.values()) == {"cached"}
    about = json.loads(output(run["w1"], "cache.json"))
    assert (about["documents"], len(about["shards"]) > 2) == (len(texts), True)
    assert TokenCache(run["w1"]["output_path"]).token_bytes[ids_in(run["w1"])].sum() == len("".join(texts).encode())


@pytest.mark.slow
def test_a_cap_is_met_exactly_and_spread_over_the_files(project, tokenizer):
    texts = [documents(count, seed) for seed, count in enumerate([400, 2, 400, 400])]
    whole = expected_ids(tokenizer, [text for part in texts for text in part])
    with Site() as site:
        site.files = {f"{number}.jsonl.gz": packed("a.jsonl.gz", part) for number, part in enumerate(texts)}
        project.write(
            SMALL
            + f"""
source = Source({[f"{site.url}/{name}" for name in site.files]}, revision="1")
executor_main([shrunk(tokenize_step(str(cap), source, tokenizer="tokenizer", max_tokens=cap)) for cap in (12_000, {len(whole) + 1})])
"""
        )
        run = project.run()
    ids = ids_in(run["12000"])
    starts = Counter(re.findall(r"file\d", tokenizer.decode(ids)))
    assert len(ids) == 12_000
    assert starts["file1"] == 2
    assert max(starts.values()) < 2 * min(starts[f"file{number}"] for number in (0, 2, 3))
    assert ids_in(roomy := run[str(len(whole) + 1)]) == whole, "a document that one turn cut is not whole again"
    assert json.loads(output(roomy, "cache.json"))["documents"] == 1202
    assert [
        (bool(file["etag"]), file["whole"]) for file in json.loads(output(run["12000"], "sources.json"))["files"]
    ] == [(True, whole) for whole in (False, True, False, False)]


@pytest.mark.slow
def test_a_killed_step_redoes_only_its_unfinished_shards(project, tokenizer):
    texts, reached, go_on = [documents(100, seed) for seed in range(4)], threading.Event(), threading.Event()
    with Site() as site:
        site.files = {f"{number}.jsonl": packed("a.jsonl", part) for number, part in enumerate(texts)}
        site.before_sending = lambda path: path == "2.jsonl" and (reached.set() or go_on.wait(60)) and None
        urls = [f"{site.url}/{name}" for name in site.files]
        project.write(
            SMALL
            + f"executor_main([tokenize_step('t', Source({urls}, revision='1'), tokenizer='tokenizer', workers=1)])"
        )
        first = project.start()
        first.until(reached.is_set)
        first.kill_everything()
        go_on.set()
        site.fetched.clear()
        run = project.run()
    assert sorted(site.fetched) == ["2.jsonl", "3.jsonl"]
    assert ids_in(run["t"]) == expected_ids(tokenizer, [text for part in texts for text in part])


@pytest.mark.slow
def test_one_long_file_carries_on_from_its_last_part(project, tokenizer):
    texts, allowed = documents(1000), iter([80_000])
    with Site() as site:
        site.files["a.jsonl"] = packed("a.jsonl", texts)
        site.cut_after, site.before_sending = (
            lambda path: next(allowed, None),
            lambda path: len(site.fetched) == 2 and 403,
        )
        project.write(
            SMALL
            + f"executor_main([shrunk(tokenize_step('t', Source('{site.url}/a.jsonl', revision='1'), tokenizer='tokenizer'))])"
        )
        assert "Traceback" not in project.run(status=1).text
        run = project.run()
    assert "tokens of an earlier attempt" in run.text
    assert ids_in(run["t"]) == expected_ids(tokenizer, texts)


@pytest.mark.slow
def test_a_broken_line_is_a_plain_error_early_or_late(project, tokenizer):
    write_files(project.folder, [200, 200])
    project.write(SMALL + "executor_main([shrunk(tokenize_step('t', 'data/*.jsonl', tokenizer='tokenizer'))])")
    with (project.folder / "data/1.jsonl").open("a") as file:
        file.write("oops\n")
    run = project.run(status=1)
    assert "1.jsonl, line 201" in run["t"]["reason"]
    assert "Traceback" not in run.text
    (project.folder / "data/0.jsonl").write_text('{"content": "a"}')
    assert "0.jsonl, line 1: there is no field" in project.run(status=2).text


def test_a_file_that_is_edited_while_it_is_read_is_never_cached(project):
    (project.folder / "text").write_text("one")
    project.write("executor_main([step('a', plain=local_input('text'))])")
    run = project.start_held("a")
    (project.folder / "text").write_text("two")
    project.let_go("a")
    assert "was edited after planning" in run.finish(1)["a"]["reason"]
    (project.folder / "text").write_text("one")
    assert project.plan()["a"]["state"] == "todo"


def test_learned_tokenizers_lose_no_text(project):
    (project.folder / "seen.txt").write_text("\n".join(documents(50)))
    (project.folder / "new.txt").write_text(new := "über 猫 ▁ 🙂 <|endoftext|> done")
    project.write(
        SMALL
        + """
learned = {"bpe": bpe_step("bpe", "seen.txt", vocab_size=300), "chars": characters_step("chars", "seen.txt", vocab_size=300)}
executor_main([tokenize_step(f"by-{kind}", "new.txt", tokenizer=step) for kind, step in learned.items()])
"""
    )
    run = project.run()
    for kind in ("bpe", "chars"):
        ids, cache = ids_in(run[f"by-{kind}"]), TokenCache(run[f"by-{kind}"]["output_path"])
        assert Tokenizer.from_str(output(run[kind], "tokenizer.json")).decode(ids) == new
        assert (ids.count(cache.vocabulary.separator), cache.token_bytes[ids].sum()) == (1, len(new.encode()))
    assert len(ids_in(run["by-chars"])) == len(new) + 2 + 3 + 1  # Two new characters in bytes, and the separator.


def test_the_plan_shows_epochs_and_warns_where_a_cap_causes_repeats(project, tokenizer):
    size = len(expected_ids(tokenizer, write_files(project.folder, [20])))
    project.write(
        SMALL
        + """
from tests.support.training import tiny_config
caps = {"capped": 500, "whole": None, "roomy": 5000}
parts = {name: Component(tokens=tokenize_step(name, "data", tokenizer="tokenizer", max_tokens=cap)) for name, cap in caps.items()}
executor_main([train_step("run", tiny_config(data=Mixture(components=parts, changes={51: {"whole": 2, "roomy": 0}}), steps=100))])
"""
    )
    plan = project.plan()
    assert plan["run"]["sources"] == {
        "capped": {"tokens": 4267, "epochs": 4267 / 500},
        "roomy": {"tokens": 2133, "epochs": 2133 / 5000},
        "whole": {"tokens": 6400},
    }
    assert "WARNING: capped is read 8.53 times over" in plan.text
    project.run("--run-only", "capped|whole|roomy")
    after = project.plan()["run"]
    assert [after["sources"][name]["epochs"] for name in ("whole", "roomy")] == [6400 / size, 2133 / size]
    assert len(after["warnings"]) == 1
