"""Write records as compressed JSON Lines, which any step reads as a source."""

import base64
import datetime
import decimal
import gzip
import json
import uuid
from typing import Any

from infra.folder_names import DATASET_CARD_FILE
from infra.storage import store_for
from steps.data.sources.records import Record

_PART_BYTES = 2**23


class Parts:
    """The compressed files of one shard. The same lines always give the same bytes."""

    def __init__(self, folder: str, shard: int, *, is_one_file: bool = False) -> None:
        self._folder, self._shard, self._is_one_file = folder, shard, is_one_file
        self.lines, self.sizes = bytearray(), dict[str, int]()

    def add(self, line: str) -> None:
        self.lines += line.encode(errors="backslashreplace") + b"\n"  # That spells a lone surrogate as JSON does.
        if len(self.lines) >= _PART_BYTES and not self._is_one_file:
            self.save()

    def save(self) -> None:
        name = part_name(self._shard, len(self.sizes))
        store_for(self._folder).write(f"{self._folder}/{name}", data := gzip.compress(self.lines, 3, mtime=0))
        self.sizes[name] = len(data)
        self.lines.clear()


def part_name(shard: int, number: int = 0) -> str:
    return f"part-{shard:07d}-{number:05d}.jsonl.gz"


def write_dataset_card(folder: str) -> None:
    """Tell the `datasets` library which of a step's files hold its records."""
    card = {"configs": [{"config_name": "default", "data_files": "part-*.jsonl.gz"}]}
    store_for(folder).write(f"{folder}/{DATASET_CARD_FILE}", f"{json.dumps(card)}\n".encode())


def as_line(record: Record) -> str:
    """JSON has neither NaN nor infinity, so they become null."""
    try:
        return json.dumps(record, ensure_ascii=False, allow_nan=False, default=_as_json)
    except ValueError:
        finite = json.loads(json.dumps(record, default=_as_json), parse_constant=lambda _: None)
        return json.dumps(finite, ensure_ascii=False)


def _as_json(value: Any) -> Any:
    """Convert the types that Parquet and NumPy have, and JSON lacks."""
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, decimal.Decimal | uuid.UUID):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a value of type {type(value).__name__}")
