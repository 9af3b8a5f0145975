"""Divide a source's files and a token budget among shards. The division does not depend on the number of workers."""

import itertools
from collections import defaultdict
from dataclasses import replace

from steps.data import shard_map
from steps.data.sources.files import File
from steps.data.tokens.shards import Reading, Shard
from steps.formats.tokens.cache_description import Stretch

_SMALLEST_QUOTA = 1024
_BYTES_PER_TOKEN = 2  # A rough figure for a compressed file.


def share_out(tokens: int, readings: list[Reading], files: list[File]) -> list[Reading]:
    """Divide a budget of `tokens` among files: by size if all sizes are known, and otherwise equally.

    A small budget goes to only some of the files, evenly spaced.
    """
    count = min(len(readings), max(tokens // _SMALLEST_QUOTA, 1))
    chosen = [readings[(2 * index + 1) * len(readings) // (2 * count)] for index in range(count)]
    sizes = [files[reading.file].size for reading in chosen]
    ends = [0, *itertools.accumulate(1 if None in sizes else (size or 1) for size in sizes)]
    quotas = [tokens * end // ends[-1] - tokens * start // ends[-1] for start, end in itertools.pairwise(ends)]
    return [
        # A cut document gets one extra token, since `join` drops the separator at the cut.
        replace(reading, quota=quota + reading.is_cut, taken=0, is_cut=False)
        for reading, quota in zip(chosen, quotas, strict=True)
        if quota
    ]


def group(readings: list[Reading], files: list[File], turn: int) -> list[Shard]:
    def size_of(reading: Reading) -> int | None:
        size = files[reading.file].size
        return size if reading.quota is None else min(reading.quota * _BYTES_PER_TOKEN, size or shard_map.SHARD_BYTES)

    groups = shard_map.in_shards(readings, size_of, shard_map.SHARD_BYTES)
    return [Shard(f"shard-{turn}-{number:05d}", each) for number, each in enumerate(groups)]


def join(shards: list[Shard]) -> tuple[list[Stretch], int]:
    """Return the stretches of the shards' parts in the order of the source's files, and the number of documents.

    A document that was cut in one turn and continued in a later turn is joined again.
    """
    spans: dict[int, list[tuple[Shard, int, int, bool]]] = defaultdict(list)
    for shard in shards:
        ends = itertools.accumulate(reading.taken for reading in shard.readings)
        for reading, end in zip(shard.readings, ends, strict=True):
            spans[reading.file].append((shard, end - reading.taken, end, reading.is_cut))
    stretches: list[Stretch] = []
    documents = sum(shard.documents for shard in shards)
    for _, file_spans in sorted(spans.items()):
        for turn, (shard, start, end, is_cut) in enumerate(file_spans, 1):
            rejoined = is_cut and turn < len(file_spans)
            documents -= rejoined
            _extend(stretches, shard, start, end - rejoined)
    return stretches, documents


def _extend(stretches: list[Stretch], shard: Shard, start: int, end: int) -> None:
    for part in shard.parts:
        if (tokens := min(end, part.tokens) - (offset := max(start, 0))) > 0:
            last = stretches[-1] if stretches else None
            if last and (last.file, last.offset + last.tokens) == (part.file, offset):
                last.tokens += tokens
            else:
                stretches.append(replace(part, offset=offset, tokens=tokens))
        start, end = start - part.tokens, end - part.tokens
