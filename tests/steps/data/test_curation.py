"""Filtering, mapping, deduplicating and decontaminating."""

import datetime
import gzip
import json
import random
from pathlib import Path

import cloudpickle
import pyarrow.parquet
import pytest

from executor import InputError
from steps import Source, Task, decontaminate_step, dedup_step, filter_step, map_step, standard_task
from steps.data.curation.minhash import Bands
from steps.data.curation.runs import Runs
from steps.data.curation.words import ngram_hashes, word_hashes, words_in
from tests.support.corpus import documents, expected_ids, ids_in, packed, write_tokenizer


def records_in(folder):
    parts = sorted(Path(folder).glob("part-*.jsonl.gz"))
    return [json.loads(line) for part in parts for line in gzip.decompress(part.read_bytes()).splitlines()]


def texts_in(folder):
    return [record["text"] for record in records_in(folder)]


def counts_in(folder):
    return json.loads(Path(folder, "counts.json").read_text())


def saved(texts, name="a.jsonl"):
    Path(name).write_bytes(packed(name, texts))
    return name


def test_exact_deduplication_keeps_the_first_of_each_text_across_files_and_shards(make):
    texts = [str(number) * (number % 5) for number in random.Random(0).choices(range(3000), k=5000)]
    files = [saved(texts[:3000]), saved(texts[3000:4000], "b.parquet"), saved(texts[4000:], "c.jsonl.zst")]
    folder, unique = make(dedup_step("unique", files)), list(dict.fromkeys(texts))
    assert texts_in(folder) == unique
    assert counts_in(folder) == {
        "format": 1,
        "read": 5000,
        "kept": len(unique),
        "dropped": {"duplicate": 5000 - len(unique)},
    }


@pytest.mark.slow
@pytest.mark.parametrize(("similarity", "rate"), [(0.3, 0.001), (0.7, 0.565), (0.75, 0.772), (0.8, 0.924)])
def test_minhash_finds_planted_pairs_as_often_as_theory_says(make, monkeypatch, similarity, rate):
    monkeypatch.setattr("steps.data.curation.repeats._MOST_KEYS", 10_000)
    chance, pairs, shared = random.Random(0), 1500, round(40 * similarity)  # Of 40 different 5-grams in a pair.
    words = [[f"w{chance.getrandbits(40)}" for _ in range(44)] for _ in range(pairs)]
    own = (40 - shared) // 2
    firsts, seconds = [" ".join(each[: 44 - own]) for each in words], [", ".join(each[own:]).upper() for each in words]
    kept = texts_in(make(dedup_step("unique", saved(firsts + seconds), "minhash")))
    assert kept[:pairs] == firsts
    assert 2 - len(kept) / pairs == pytest.approx(rate, abs=3 * (rate * (1 - rate) / pairs) ** 0.5)


def test_short_texts_and_scripts_without_spaces(make):
    chinese = "".join(map(chr, range(0x4E00, 0x4F00)))
    texts = ["yes", "no", "...", "!!!", chinese, "Yes!", "...", chinese + "了"]
    assert texts_in(make(dedup_step("unique", saved(texts), "minhash"))) == texts[:5]
    plain = "".join(random.Random(0).choices([*map(chr, range(128))], k=2000))
    assert words_in(plain) == words_in(f"{plain} —")


def test_every_field_is_kept_and_the_text_field_is_passed_on(make):
    columns = {"body": ["é one", "two", "é one"], "day": [datetime.date(2020, 1, 2)] * 3, "tags": [{"a": [1]}] * 3}
    pyarrow.parquet.write_table(pyarrow.table(columns), "a.parquet")
    marked = map_step(
        "marked", Source("a.parquet", "body"), lambda r: None if r["body"] == "two" else r | {"x": "\ud800"}
    )
    expected = {"body": "é one", "day": "2020-01-02", "tags": {"a": [1]}, "x": "\ud800"}
    assert records_in(make(dedup_step("unique", marked))) == [expected]


def test_drops_are_counted_and_sampled_by_reason(make):
    def is_short(record):
        return len(record["text"]) < 4

    tests = [is_short, lambda record: ("x" not in record["text"], "has an x"), lambda record: record["text"]]
    folder = make(filter_step("kept", saved(["a", "longer", "x", "", "<b>long"]), keep=tests))
    assert (texts_in(folder), counts_in(folder)["dropped"]) == (["a"], {"is_short": 2, "has an x": 1, "function 3": 1})
    assert json.loads(Path(folder, "dropped.json").read_text())["samples"]["is_short"] == ["longer", "<b>long"]
    assert "dropped 2: is_short\n    'longer'" in Path(folder, "summary.txt").read_text()


def test_a_fault_names_its_record_in_any_slice(make):
    source = saved([*map(str, range(1, 500)), "0"])
    with pytest.raises(ZeroDivisionError) as raised:
        make(filter_step("kept", source, keep=lambda record: 1 / int(record["text"])))
    assert raised.value.__notes__[0].endswith("a.jsonl, line 500.")
    with pytest.raises(InputError, match="line 1: the function must return a dict or None, not '1'"):
        make(map_step("texts", source, lambda record: record["text"]))
    with pytest.raises(InputError, match="line 1: the record cannot be written as JSON"):
        make(map_step("sets", source, lambda record: {"text": {1}}))


def test_decontamination_finds_long_runs_and_whole_short_questions(make):
    long, short = " ".join(f"word{n}" for n in range(30)), "Which gas do green plants take from the air"
    items = [
        {"query": f"Question: {text}?\nAnswer:", "choices": ["yes", "no"], "gold": 0} for text in (long, short, "Why")
    ]
    Path("task.jsonl").write_text("\n".join(map(json.dumps, items)))
    clean = [" ".join(long.split()[5:17]), "Which gas do green plants take", "Why? Yes.", ""]
    leaks = ["See: " + ",\n".join(long.upper().split()[5:18]), f"Quiz 3. {short}? Think."]
    folder = make(decontaminate_step("clean", saved(leaks + clean), {"quiz": Task("task.jsonl", shots=1)}))
    assert (texts_in(folder), counts_in(folder)["dropped"]) == (clean, {"overlaps quiz": 2})


PIPELINE = """
    from steps import *
    LEAST = 30
    def keep(record):
        if record["text"].startswith("file1 doc0 "):
            begin({"name": "second"})
        if record["text"].startswith("file0 doc0 "):
            note("first")
        return len(record["text"]) > LEAST
    def pipeline(workers):
        kept = filter_step(f"kept{workers}", ["a.jsonl", "b.jsonl"], keep=lambda record: keep(record), workers=workers)
        return tokenize_step(f"tokens{workers}", dedup_step(f"unique{workers}", kept, workers=workers), tokenizer="tokenizer")
    executor_main([pipeline(int(workers)) for workers in os.environ["WORKERS"]])
"""


@pytest.mark.slow
def test_a_pipeline_survives_a_kill_is_the_same_for_any_workers_and_drifts(project):
    tokenizer, texts = write_tokenizer(project.folder / "tokenizer"), documents(40, 0) + documents(40, 1)
    for name, part in (("a.jsonl", texts[:40]), ("b.jsonl", texts[40:] + texts[1:9])):  # The spaces make two shards.
        (project.folder / name).write_bytes(packed(name, part) + b" " * 1_500_000)
    project.write(PIPELINE)
    project.start_held("second", WORKERS="1").kill_everything()
    project.let_go("second")
    assert project.ran() == ["first", "second"]
    run = project.run(WORKERS="1")
    assert project.ran() == ["second"]
    assert ids_in(run["tokens1"]) == expected_ids(tokenizer, [text for text in texts if len(text) > 30])

    run = project.run(WORKERS="12")
    one, two = (
        {file.name: file.read_bytes() for file in Path(run[f"unique{n}"]["output_path"]).glob("[!.]*")} for n in "12"
    )
    assert one == two
    project.edit("LEAST = 30", "LEAST = 31")
    assert "LEAST" in project.plan(WORKERS="1").drift("kept1")[0]


@pytest.mark.slow
def test_datatroves_filters_keep_what_they_keep_in_datatrove(project):
    filters = pytest.importorskip("datatrove.pipeline.filters")
    from datatrove.data import Document

    lines = "".join(f"The walker number {n} will have to cross the river with care and skill.\n" for n in range(6))
    texts = [
        lines,
        "Too short.",
        lines + "Please enable javascript to go on.\nno stop here",
        lines + "lorem ipsum is here.",
    ]
    (project.folder / "a.jsonl").write_bytes(packed("a.jsonl", texts))
    tests = "[GopherQualityFilter(min_doc_words=50), C4QualityFilter(), FineWebQualityFilter()]"
    project.write(f"""
        from datatrove.pipeline.filters import C4QualityFilter, FineWebQualityFilter, GopherQualityFilter
        from steps import filter_step
        executor_main([filter_step("kept", "a.jsonl", keep={tests})])
    """)
    folder, theirs = project.run()["kept"]["output_path"], [Document(text, "id") for text in texts]
    for each in eval(tests, vars(filters).copy()):
        theirs = list(each.run(theirs))
    assert texts_in(folder) == [each.text for each in theirs] == [lines.strip()] * 2
    assert counts_in(folder)["dropped"] == {"gopher_short_doc": 1, "lorem_ipsum": 1}
    assert project.plan().drift("kept") == []
    project.edit("min_doc_words=50", "min_doc_words=40")
    assert project.plan().drift("kept") == ["keep[0]: the content changed"]


def test_vowel_signs_belong_to_their_words():
    assert len(words_in("निम्नलिखित में से कौन सा विकल्प")) == 6


def test_the_text_field_is_inherited_and_a_glob_leaves_out_the_summary(make):
    Path("a.jsonl").write_text('{"text": "title", "body": "one"}\n{"text": "title", "body": "two"}\n')
    bodies = filter_step("bodies", Source("a.jsonl", "body"), keep=len)
    assert counts_in(make(dedup_step("unique", bodies / "part-*")))["kept"] == 2
    assert counts_in(make(filter_step("again", f"{make(bodies)}/*", keep=lambda record: [False, "no"])))["dropped"] == {
        "no": 2
    }
    with pytest.raises(InputError, match="'body' and 'text'"):
        dedup_step("mixed", [filter_step("titles", "a.jsonl", keep=len), bodies])


def write_records(name, *records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def test_short_texts_whose_hashes_collide_are_kept(make):
    titles = ["garden marble yellow engine silver", "window ribbon meadow orange falcon"]
    titles += ["forest pillow copper kettle river", "castle ribbon island mirror engine"]
    texts = [*titles, "plumless", "buckeroo"]  # The last two have the same CRC-32.
    assert texts_in(make(dedup_step("unique", saved([*texts, "Buckeroo!"]), "minhash"))) == texts


@pytest.mark.parametrize("count", [2, 9, 9000])
def test_the_minima_are_datasketchs_and_each_band_names_the_run_of_its_first(count):
    from datasketch import MinHash

    def minima(text):
        words, sketch = words_in(text), MinHash(112, seed=1, hashfunc=int, scheme="affine32")
        sketch.update_batch((ngram_hashes(word_hashes(words), min(5, len(words))) >> 32).tolist())
        return sketch.hashvalues.reshape(14, 8)

    text = " ".join(f"w{n}" for n in range(count))
    for number, (ours, theirs) in enumerate(zip(Bands(5, 14, 8).of(text), minima(text), strict=True)):
        assert ours[:32] == theirs.tobytes()
        assert minima(ours[32:].decode())[number, 0] == theirs[0]


@pytest.mark.parametrize(
    "layout", [None, "Q: {}\n(A) {}\n(B) {}\n(C) {}\n(D) {}\nA:", "{} A) {} B) {} C) {} D) {} Answer:"]
)
def test_a_question_with_lettered_options_is_sought_with_its_answer(make, layout):
    question, options = "Which gas fills most of air?", ["I and II only", "II and III only", "plain nitrogen", "none"]
    if layout:
        record = {"query": layout.format(question, *options), "choices": list("ABCD"), "gold": 2}
        task = Task(write_records("task.jsonl", record))
    else:
        record = {"question": question, "choices": options, "answer": 2, "subject": "air"}
        task = standard_task("mmlu", source=write_records("task.jsonl", record))
    listed = " ".join(map("{}. {}".format, "ABCD", options))
    clean, leaks = [f"Who won? {listed}", question], [f"Quiz: {question} Plain nitrogen.", f"{question} {listed}"]
    step = decontaminate_step("clean", saved(clean + leaks), task)
    assert (texts_in(make(step)), step.version) == (clean, 2)


@pytest.mark.parametrize(
    ("question", "stock_phrase"),
    [
        ("根据以上材料可以得出的结论是唐朝的长安城人口超过了一百万", "根据以上材料可以得出的结论是"),
        (
            "つぎのうちただしいものはどれですか。富士山の標高と琵琶湖の面積について",
            "つぎのうちただしいものはどれですか",
        ),
        ("ข้อใดต่อไปนี้ถูกต้องที่สุดเกี่ยวกับการสังเคราะห์ด้วยแสงของพืชในเวลากลางวัน", "ข้อใดต่อไปนี้ถูกต้องที่สุด"),
        ("ຂໍ້ໃດຕໍ່ໄປນີ້ຖືກຕ້ອງທີ່ສຸດກ່ຽວກັບການສັງເຄາະແສງຂອງພືດໃນເວລາກາງເວັນ", "ຂໍ້ໃດຕໍ່ໄປນີ້ຖືກຕ້ອງທີ່ສຸດ"),
    ],
    ids=["Chinese", "Japanese", "Thai", "Lao"],
)
def test_without_spaces_a_leak_is_dropped_and_a_stock_phrase_is_not(make, question, stock_phrase):
    task = Task(write_records("task.jsonl", {"query": question, "choices": ["yes", "no"], "gold": 0}))
    filler = question[::-1]
    clean = [filler + stock_phrase + filler]
    step = decontaminate_step("clean", saved([*clean, filler + question + filler]), task)
    assert (texts_in(make(step)), step.version) == (clean, 2)


def test_numbers_that_json_lacks_become_null(make):
    scores = [0.5, float("nan"), float("-inf")]
    pyarrow.parquet.write_table(
        pyarrow.table({"text": ["a", "NaN", "c"], "x": [[each] for each in scores]}), "a.parquet"
    )
    expected = [{"text": "a", "x": [0.5]}, {"text": "NaN", "x": [None]}, {"text": "c", "x": [None]}]
    assert records_in(make(dedup_step("unique", "a.parquet"))) == expected


@pytest.mark.slow
def test_the_datasets_library_loads_a_steps_folder(make):
    datasets = pytest.importorskip("datasets")
    folder = make(
        dedup_step("unique", write_records("a.jsonl", {"text": "a", "x": 0.5}, {"text": "b", "x": float("nan")}))
    )
    assert datasets.load_dataset(folder, cache_dir="cache")["train"]["x"][:] == [0.5, None]


def test_after_a_map_that_adds_text_the_field_must_be_stated(make):
    source = Source(write_records("a.jsonl", {"body": "A"}, {"body": "a"}), "body")
    lower = map_step("lower", source, lambda record: record | {"text": record["body"].lower()})
    with pytest.raises(InputError, match="has both 'body' and 'text'"):
        make(dedup_step("unique", lower))
    again = map_step("again", lower, dict)
    assert len(texts_in(make(again))) == 2
    with pytest.raises(InputError, match="has both 'body' and 'text'"):
        make(dedup_step("unique", again))
    assert [len(texts_in(make(dedup_step("unique", Source(lower, field))))) for field in ("text", "body")] == [1, 2]


def test_a_readme_is_no_document_and_other_text_beside_records_is_refused(make):
    Path("set").mkdir()
    saved(["a"], "set/train.jsonl")
    assert not dedup_step("unique", "set").config.source.has_notes
    for name in ("README.md", "LICENSE", "dataset_infos.json"):
        Path("set", name).write_text("{}")
    assert dedup_step("unique", "set").config.source.has_notes
    for source in ("set", "set/*", Source("set", format="jsonl")):
        assert texts_in(make(dedup_step("unique", source))) == ["a"]
    Path("set/about.txt").write_text("b")
    for source in ("set", "set/*"):
        with pytest.raises(InputError, match=r"about\.txt beside records"):
            dedup_step("unique", source)
    assert texts_in(make(dedup_step("unique", ["set/*.jsonl", "set/*.txt"]))) == ["a", "b"]


def test_a_shard_is_not_sent_the_names_of_all_files(make, monkeypatch):
    def spread(call, shards, **_):
        assert all(cloudpickle.dumps((call, shard)).count(b".txt") < 10 for shard in shards)
        return list(map(call, shards))

    monkeypatch.setattr("steps.data.shard_map.spread", spread)
    for number in range(20):
        Path(f"{number}.txt").write_text("text")
    for step in (filter_step("a", "*.txt", keep=len), map_step("b", "*.txt", dict), dedup_step("c", "*.txt")):
        assert counts_in(make(step))["read"] == 20


@pytest.mark.parametrize(
    ("page", "question", "same"),
    [
        ('_Which_ gas is __not "noble"?__ Say _(one)_ name', 'Which gas is not "noble"? Say (one) name', True),
        ("Which gas does photo\u00adsynthesis give off", "Which gas does photosynthesis give off", True),
        ("哪种气体_不是_稀有气体", "哪种气体不是稀有气体", True),
        ("call snake_case with one value", "call snake case with one value", False),
        ("The cup fell as _ was wet", "The cup fell as was wet", False),
    ],
)
def test_emphasis_and_soft_hyphens_do_not_hide_a_question(page, question, same):
    assert (Runs(page).hashes(3).tolist() == Runs(question).hashes(3).tolist()) == same
