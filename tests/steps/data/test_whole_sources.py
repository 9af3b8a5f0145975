"""A source is read to its end and in one version, or the reading fails."""

import gzip
import json
import random
import zlib

import pytest

from infra import InputError, open_file
from infra.storage import store_for
from steps.data.sources import web
from steps.data.sources.documents import Documents
from steps.data.sources.files import File, split_large
from tests.support.corpus import documents, packed
from tests.support.web import TOKEN, Site

TEXTS = documents(90)
JSONL = packed("a.jsonl", TEXTS)


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr(web.time, "sleep", lambda _: None)
    with Site() as site:
        yield site


def read(url, size=None):
    """With a `size`, read the file in slices."""
    texts = []
    for file in split_large([File(str(url), size)], (size or 0) // 3 + 1):
        with Documents(file, "text") as pieces:
            texts += [record["text"] for record in pieces.whole_records()]
    return texts


@pytest.mark.parametrize("ending", ["gz", "bz2", "xz", "zst"])
def test_every_stream_of_an_archive_is_read_or_the_damage_is_named(tmp_path, ending):
    path = tmp_path / f"a.jsonl.{ending}"
    first, second, third = (packed(path.name, TEXTS[start : start + 30]) for start in (0, 30, 60))
    between = {"xz": bytes(2**17), "zst": b"\x50\x2a\x4d\x18\x02\0\0\0ab"}.get(ending, b"")  # What the format allows.
    path.write_bytes(first + between + second + packed(path.name, []) + third + between)
    assert read(path) == TEXTS
    for damaged in (b"?" + second[1:] + third, second[:1], second[:-1], bytes(3) * (ending != "gz") or b"?"):
        path.write_bytes(first + damaged)
        with pytest.raises(InputError, match="truncated or damaged"):
            read(path)


@pytest.mark.parametrize("ending", ["xz", "zst"])
def test_a_window_past_the_limit_is_named(tmp_path, ending):
    block = b"\x02\0\x21\x01\x27\0\0\0"  # The header of an xz block, for LZMA2 with a window of 3 GiB.
    xz = packed("a.jsonl.xz", TEXTS)[:12] + block + zlib.crc32(block).to_bytes(4, "little") + bytes(20)
    zstd = b"\x28\xb5\x2f\xfd\0\xac\x01\0\0"  # An empty frame, with a window of 3 GiB.
    (path := tmp_path / f"a.jsonl.{ending}").write_bytes(xz if ending == "xz" else zstd)
    with pytest.raises(InputError, match="past the limit of 2 GiB"):
        read(path)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("characters", [1, 7, 2**16])
def test_a_json_array_is_read_as_json_reads_it(tmp_path, monkeypatch, indent, characters):
    monkeypatch.setattr("steps.data.sources.json_records._READ_CHARACTERS", characters)
    values = [-1.5e-7, float("-inf"), True, None, "😀]\\", [{}], 10**20]
    records = [{"x": random.Random(text).choices(values, k=3), "text": text} for text in TEXTS]
    (path := tmp_path / "a.json").write_text("\n " + json.dumps(records, indent=indent))
    with Documents(File(str(path)), "text") as file:
        assert list(file.records()) == records
    assert read(path, path.stat().st_size) == TEXTS


@pytest.mark.parametrize("value", ["[" * 10**5 + "]" * 10**5, "9" * 5000], ids=["deep", "digits"])
def test_what_python_cannot_parse_is_refused_by_line(tmp_path, value):
    (path := tmp_path / "a.jsonl").write_text(f'{{"text": "a"}}\n{{"text": "b", "x": {value}}}')
    with pytest.raises(InputError, match=r"line 2: (a record may have 128 levels|a number is too long)"):
        read(path)


@pytest.mark.parametrize("sends_etags", [True, False])
@pytest.mark.parametrize("headers", [{}, {"Content-Length": None}])
@pytest.mark.parametrize("knows_ranges", [True, False])
def test_a_break_or_a_short_range_is_not_the_end(site, sends_etags, headers, knows_ranges):
    line = JSONL.index(b"\n") + 1
    site.files["a.jsonl"], site.longest_range, cuts = JSONL, 1000, iter([line])
    site.sends_etags, site.headers, site.knows_ranges = sends_etags, headers, knows_ranges
    site.cut_after = lambda path: next(cuts, None)
    assert read(f"{site.url}/a.jsonl") == TEXTS


@pytest.mark.parametrize("sign", ["date", "length", "content"])
def test_without_an_etag_two_versions_are_not_spliced(site, sign):
    def replace(path):
        is_first = len(site.fetched) == 1
        site.files[path] = JSONL if is_first else JSONL.replace(b"fin", b"FIN") + b"\n" * (sign == "length")
        site.headers = (
            {"Last-Modified": f"Mon, 0{1 if is_first else 8} Jun 2026 10:00:00 GMT"} if sign == "date" else {}
        )
        site.cut_after = lambda path: 1000 if is_first else None

    site.sends_etags, site.before_sending = False, replace
    with pytest.raises(InputError, match="changed while it was read"):
        read(f"{site.url}/a.jsonl")


def test_a_503_is_waited_out(site, monkeypatch):
    monkeypatch.setattr(web.time, "sleep", (waits := []).append)
    answers = iter([*[503] * 12, (503, {"Retry-After": 200})])
    site.files["a.jsonl"], site.before_sending = JSONL, lambda path: next(answers, None)
    assert read(f"{site.url}/a.jsonl") == TEXTS
    assert [wait for wait in waits if wait] == [1, 2, 4, 8, 16, *[30] * 7, 201]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.jsonl.xz", "a.parquet"])
def test_a_content_encoding_is_undone_or_named(site, name):
    site.files[name], site.headers = gzip.compress(packed(name, TEXTS)), {"Content-Encoding": "gzip"}
    assert read(f"{site.url}/{name}", len(site.files[name])) == TEXTS
    site.headers = {"Content-Encoding": "br"}
    with pytest.raises(InputError, match="is sent as br"):
        read(f"{site.url}/{name}")


def test_a_gz_file_that_google_unpacks_is_asked_for_as_stored(site):
    def transcode(path):
        site.files[path] = JSONL if len(site.fetched) == 1 else gzip.compress(JSONL)

    site.headers, site.before_sending = {"x-goog-stored-content-encoding": "gzip"}, transcode
    assert read(f"{site.url}/a.jsonl.gz") == TEXTS


def test_netrc_does_not_replace_the_hubs_token(site, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    site.files["gated/b"], site.gated = JSONL, {"gated"}
    site.before_sending = lambda path: path == "gated/a" and (307, {"Location": "/gated/b"})
    with web.WebFile(f"{site.url}/gated/a", {"authorization": f"Bearer {TOKEN}"}) as file:
        assert file.read() == JSONL


def test_an_object_on_gcs_is_read_in_one_generation_and_never_unpacked_in_part(bucket, monkeypatch):
    import gcsfs

    store_for(bucket).write(url := f"{bucket}/a.jsonl", JSONL)
    address, info, generations = gcsfs.core.GCSFileSystem.url, gcsfs.core.GCSFile.details.fget, set()
    monkeypatch.setattr(
        "gcsfs.core.GCSFileSystem.url",
        lambda self, path, generation=None: generations.add(generation) or address(self, path, generation),
    )
    assert read(url) == TEXTS
    assert len(generations) == 1 and None not in generations
    monkeypatch.setattr("gcsfs.core.GCSFile.details", property(lambda file: info(file) | {"contentEncoding": "gzip"}))
    for reading in (read, open_file):
        with pytest.raises(InputError, match="has Content-Encoding: gzip"):
            reading(url)
