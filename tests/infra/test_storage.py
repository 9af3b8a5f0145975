"""Both stores keep the same contract, and the one on GCS keeps it through faults."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from infra import InputError, open_file
from infra.storage import normalise, probe, read_each, store_for
from tests.support import s3
from tests.support.gcs import LOSE_ANSWER, PAGE


def test_files_and_listings(prefix):
    store = store_for(prefix)
    assert (store.read(f"{prefix}/x"), store.children(prefix), store.sizes(prefix)) == (None, ([], []), {})
    names = ["a b", "odd/#?%20[1]*é", "odd/deep/er"]
    for name in names:
        store.write(f"{prefix}/{name}", b"0\r\n34")
    store.write(f"{prefix}-sibling/x", b"")
    assert store.children(prefix) == (["odd"], ["a b"])
    assert store.sizes(prefix) == dict.fromkeys(names, 5)
    assert store.read_range(f"{prefix}/{names[1]}", 1, 4) == b"\r\n3"
    store.move(f"{prefix}/{names[1]}", f"{prefix}/moved/{names[1]}")
    store.delete_folder(f"{prefix}/odd")
    store.delete(f"{prefix}/never there")
    assert store.sizes(prefix) == {"a b": 5, f"moved/{names[1]}": 5}
    store.delete_folder(f"{prefix}-sibling")


def test_listings_are_fresh_and_whole(prefix):
    store = store_for(prefix)
    store.children(prefix)
    for number in range(PAGE + 5):
        with open_file(f"{prefix}/{number}", "w") as file:
            file.write("é")
    assert store.sizes(prefix) == {str(number): 2 for number in range(PAGE + 5)}


def test_one_of_many_racers_wins_a_swap(prefix):
    store, url, version = store_for(prefix), f"{prefix}/state", None
    for turn in range(3):
        with ThreadPoolExecutor(8) as pool:
            swaps = [pool.submit(store.swap, url, f"{turn} {racer}".encode(), version) for racer in range(8)]
        (winner,) = (racer for racer, swap in enumerate(swaps) if swap.result())
        data, version = store.read_versioned(url)
        assert data == f"{turn} {winner}".encode()


def test_a_store_that_ignores_preconditions_is_refused(emulator, bucket):
    probe(bucket)
    assert store_for(bucket).sizes(bucket) == {}
    emulator.enforces = False
    with pytest.raises(InputError, match="ignores the conditions"):
        probe(bucket)


def test_an_s3_server_that_enforces_preconditions_is_accepted(s3_bucket):
    probe(s3_bucket)
    assert store_for(s3_bucket).sizes(s3_bucket) == {}


@pytest.mark.skipif(bool(s3.REAL_SERVER), reason="this test injects faults, which a real server cannot do")
def test_an_s3_server_that_ignores_preconditions_is_refused(s3_server, s3_bucket):
    s3_server.enforces = False
    with pytest.raises(InputError, match="ignores the conditions"):
        probe(s3_bucket)


def test_a_missing_s3_bucket_is_never_absence():
    for use in (store_for("s3://").read, store_for("s3://").children):
        with pytest.raises(OSError, match="bucket"):
            use("s3://mistyped/x")


@pytest.mark.slow
@pytest.mark.parametrize("status", [429, 503])
def test_passing_errors_are_waited_out(emulator, bucket, status):
    store, answers = store_for(bucket), itertools.cycle([status, None])
    emulator.fault = lambda method, path: next(answers)
    assert store.swap(f"{bucket}/x", b"1", None)
    assert store.read(f"{bucket}/x") == b"1"


def test_a_swap_whose_answer_was_lost_still_counts(emulator, bucket):
    answers = iter([LOSE_ANSWER])
    emulator.fault = lambda method, path: next(answers, None)
    assert store_for(bucket).swap(f"{bucket}/x", b"1", None)


@pytest.mark.slow
def test_an_error_in_reading_is_never_absence(project, emulator, bucket):
    project.write("executor_main([step('a')])")
    project.run("--prefix", bucket)
    emulator.fault = lambda method, path: 403 if path.endswith("/state") else None
    run = project.run("--prefix", bucket, status=1)
    assert "cannot read" in run.text
    assert "Traceback" not in run.text
    assert "there is no bucket" in project.plan("--prefix", "gs://mistyped/x", status=1).text
    assert project.ran() == ["a"]


def test_remote_reads_go_side_by_side(emulator, bucket):
    emulator.latency = 0.3
    assert set(read_each(store_for(bucket).read, [f"{bucket}/{n}" for n in range(20)]).values()) == {None}
    assert emulator.most_open >= 10


def test_one_spelling_for_each_place(tmp_path):
    assert normalise("gcs://bucket//a/") == "gs://bucket/a"
    assert normalise(f"file://{tmp_path}/a/../b/") == f"{tmp_path}/b"


@pytest.mark.parametrize("url", ["s4://bucket/folder", "https://example.org/folder", "hf://owner/model"])
def test_a_url_that_no_store_serves_is_refused_by_name(url):
    for use in (store_for, normalise):
        with pytest.raises(InputError, match="gs://"):
            use(url)


def test_both_spellings_of_a_bucket_reach_it(bucket):
    other = bucket.replace("gs://", "gcs://")
    store_for(other).write(f"{other}/a", b"1")
    assert normalise(f"{other}//") == bucket
    assert store_for(other).sizes(other) == store_for(bucket).sizes(bucket) == {"a": 1}


def test_an_answer_from_s3_that_is_cut_short_is_asked_for_again(s3_server, s3_bucket):
    store_for(s3_bucket).write(f"{s3_bucket}/file", b"whole content")
    s3_server.answers_to_cut = 1
    assert store_for(s3_bucket).read_range(f"{s3_bucket}/file", 0, 5) == b"whole"
