"""Read and write `own_model.pickle`: a model that has blocks of its own, with their code. Loading it runs that code.

The first line has the format and the version of Python. In format 2, a line with a signature of the rest follows, then
a line of JSON, and then the pickle. Format 1 has only the pickle, which lacks the modules that a method imports.
"""

import json
import re
import sys
from dataclasses import dataclass
from typing import Any

from infra import InputError
from infra.errors import require_format
from infra.signing import is_signed, signature
from infra.storage import store_for

FORMAT = 2
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

_FILE = "own_model.pickle"


@dataclass(frozen=True)
class OwnModelFile:
    format: int
    python: str
    is_mine: bool  # Whether it has this user's signature.
    packages: list[str]  # The top-level names of the user's modules whose code is in the pickle.
    traces: dict[str, str]  # A digest of what the blocks computed in training, by a digest of the software that ran it.
    pickled: bytes


def write_own_model(folder: str, pickled: bytes, packages: list[str], traces: dict[str, str]) -> None:
    signed = json.dumps({"packages": packages, "traces": traces}).encode() + b"\n" + pickled
    header = f"format {FORMAT}, Python {PYTHON}\n{signature(_FILE, signed)}\n"
    store_for(folder).write(f"{folder}/{_FILE}", header.encode() + signed)


def read_own_model(folder: str) -> OwnModelFile | None:
    """Read the file without running any of it. Return None if the run has none."""
    if (data := store_for(folder).read(url := f"{folder}/{_FILE}")) is None:
        return None
    damaged = InputError(f"{url} is damaged; restore it, or redo that run with --force")
    if not (header := re.match(rb"format (\d+), Python (\d+\.\d+)\n", data)):
        raise damaged
    number, python, rest = int(header[1]), header[2].decode(), data[header.end() :]
    require_format(url, number, FORMAT)
    if number == 1:
        return OwnModelFile(number, python, False, [], {}, rest)
    claimed, _, signed = rest.partition(b"\n")
    line, _, pickled = signed.partition(b"\n")
    try:
        about: dict[str, Any] = json.loads(line)
        packages, traces = list(about["packages"]), dict(about["traces"])
    except (ValueError, KeyError, TypeError):
        raise damaged from None
    return OwnModelFile(number, python, is_signed(_FILE, signed, claimed), packages, traces, pickled)
