"""One pass over a source's records: each is kept, changed or dropped, and the result is written as a new source."""

import gzip
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from executor import InputError, current_attempt
from infra.storage import store_for
from steps.data import shard_map
from steps.data.curation.findings import Findings, write_findings
from steps.data.curation.state_watch import StateWatch
from steps.data.record_parts import Parts, as_line
from steps.data.sources.documents import Documents
from steps.data.sources.files import File, list_files, split_large
from steps.data.sources.records import Record
from steps.data.sources.source import Source

_LEAST_SHARD_BYTES = 2**21
_WANTED_SHARDS = 16  # A user's function runs on one core, so even a small corpus is split.


class Dropped(NamedTuple):
    reason: str


# It takes the open file, a record and its number within the shard, and returns the record to write.
Judge = Callable[[Documents, Record, int], Record | Dropped]


@dataclass(frozen=True)
class Shard:
    number: int
    files: list[File]
    text_field: str
    etags: list[tuple[str, str]] = field(default_factory=list)  # Reading fills this in.

    def records(self) -> Iterator[tuple[Documents, Record, int]]:
        number = 0
        for file in self.files:
            with Documents(file, self.text_field) as documents:
                if documents.etag:
                    self.etags.append((file.name, documents.etag))
                for record in documents.whole_records():
                    yield documents, record, number
                    number += 1
                    current_attempt().progress(number, note="records")


class Curation:
    """A source in shards, whose bounds depend only on its files. So the output is the same for any worker count."""

    def __init__(self, source: Source, output_path: str, workers: int | None) -> None:
        files = list_files(source)
        share = sum(file.size or 0 for file in files) // _WANTED_SHARDS
        most_bytes = min(max(share, _LEAST_SHARD_BYTES), shard_map.SHARD_BYTES)
        files = split_large(files, most_bytes)
        groups = shard_map.in_shards(files, lambda file: file.size, most_bytes)
        self.shards = [Shard(number, group, source.text_field) for number, group in enumerate(groups)]
        self.map, self._folder = shard_map.ShardMap(output_path, files, workers), output_path
        self.etags: list[list[str]] = []  # Those of earlier passes, with which the last pass must agree.

    def write(self, judge_of: Callable[[Shard], Judge], functions: Sequence[object] = ()) -> None:
        """Make the last pass. `judge_of` is called once in the process of each shard.

        Each shard gets a pickle of it, so it should not hold the config, which may list thousands of files.
        `functions` are those of the user's that the judge calls. With several shards, they must keep no state.
        """
        folder, store = self._folder, store_for(self._folder)
        work = partial(_write_shard, judge_of, functions if len(self.shards) > 1 else (), folder)
        results = self.map.run("write", work, self.shards, partial(_has_all_parts, folder))
        shard_map.require_one_version(self.etags + [etag for each in results for etag in each["etags"]])
        parts = {name for each in results for name in each["parts"]}
        for name in store.children(folder).files:
            if name.startswith("part-") and name not in parts:
                store.delete(f"{folder}/{name}")
        if not parts:  # An empty output is still a source.
            Parts(folder, 0).save()
        total = Findings()
        for each in results:
            total.add(Findings(**each["findings"] | {"dropped": Counter(each["findings"]["dropped"])}))
        if not total.read:
            raise InputError(f"{self.shards[0].files[0].url} holds no record; give it some")
        write_findings(folder, total)
        self.map.finish()


def _write_shard(
    judge_of: Callable[[Shard], Judge], functions: Sequence[object], folder: str, shard: Shard
) -> dict[str, Any]:
    judge, parts, findings = judge_of(shard), Parts(folder, shard.number), Findings()
    watch = StateWatch(functions)
    for documents, record, number in shard.records():
        findings.read += 1
        if isinstance(result := watch.call(judge, documents, record, number), Dropped):
            findings.drop(result.reason, record.get(shard.text_field, record))
            continue
        try:
            line = as_line(result)
        except (TypeError, ValueError, RecursionError) as error:
            raise documents.error(f"the record cannot be written as JSON ({error}); use plain values") from None
        parts.add(line)
    watch.check()
    if parts.lines:
        parts.save()
    return {"parts": list(parts.sizes), "sizes": parts.sizes, "findings": findings, "etags": shard.etags}


def _has_all_parts(folder: str, result: dict[str, Any], sizes: dict[str, int]) -> bool:
    if "sizes" in result:
        return result["sizes"].items() <= sizes.items()
    try:  # An earlier release recorded no sizes, but a part that is cut short does not unpack.
        return all(gzip.decompress(store_for(folder).read(f"{folder}/{name}") or b"") for name in result["parts"])
    except (EOFError, gzip.BadGzipFile, zlib.error):
        return False
