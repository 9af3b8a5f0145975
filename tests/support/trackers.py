"""What trackers were given, read back by their own libraries."""

import json
import struct
from pathlib import Path

_BLOCK, _HEADER = 32768, 7


def tensorboard_rows(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events, rows = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload(), {}
    for tag in events.Tags()["scalars"]:
        for event in events.Scalars(tag):
            row = rows.setdefault(event.step, {"step": event.step})
            assert tag not in row
            row[tag] = event.value
    return [rows[step] for step in sorted(rows)]


def wandb_sessions(folder):
    """The run's record and the rows of each offline session, oldest first."""
    sessions = []
    for records in _sessions(folder):
        rows = []
        for items in (record.history.item for record in records if record.HasField("history")):
            row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
            rows.append({"step": row["_step"]} | {name: value for name, value in row.items() if name[0] != "_"})
        sessions.append((next(record.run for record in records if record.HasField("run")), rows))
    return sessions


def wandb_endings(folder):
    """The exit code of each offline session, and whether it was marked as preempted."""
    return [
        (
            next(record.exit.exit_code for record in records if record.HasField("exit")),
            any(record.HasField("preempting") for record in records),
        )
        for records in _sessions(folder)
    ]


def _sessions(folder):
    paths = sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    return [[*_records(path.read_bytes())] for path in paths]


def _records(data):
    """A file in LevelDB's log format, after a header: pieces that cross no block's end, the last of kind 1 or 4."""
    from wandb.proto.wandb_internal_pb2 import Record

    place, record = _HEADER, b""
    while place < len(data):
        if (room := -place % _BLOCK) < _HEADER:
            place += room
        _, length, kind = struct.unpack_from("<IHB", data, place)
        place += _HEADER + length
        record += data[place - length : place]
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""
