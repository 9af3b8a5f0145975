"""A model's safetensors files, read by byte range and written as a stream, on a disk or in a bucket.

The safetensors library reads parts only of local files, and writes only tensors that are all in memory.
"""

import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from infra import InputError
from infra.storage import read_each, store_for
from infra.storage.checked_writes import CheckedFile, write_checked
from infra.storage.schemes import is_remote
from steps.formats.tokens.tokenizer_files import read_json

_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F64": np.float64}
_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_FILE_BYTES = 4 * 10**9
_VALUES_PER_WRITE = 2**20


class Declared(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class _Stored(NamedTuple):
    url: str
    start: int
    end: int
    dtype: str
    shape: tuple[int, ...]


class TensorFiles:
    """The tensors of the model in a folder. `names` are those that are not empty."""

    def __init__(self, folder: str) -> None:
        self._folder, self._store = folder, store_for(folder)
        present = self._store.children(folder).files
        # Like transformers, take the single file if a folder also has shards.
        index = None if _SINGLE in present else read_json(f"{folder}/{_INDEX}")
        files = sorted(set(index["weight_map"].values())) if index else [_SINGLE]
        if missing := [file for file in files if file not in present]:
            raise InputError(f"{folder} has no {missing[0]}; only safetensors weights can be read")
        # On a disk the files may be links, as in the hub's cache.
        sizes = self._store.sizes(folder) if is_remote(folder) else {n: os.path.getsize(f"{folder}/{n}") for n in files}
        self._sizes = {f"{folder}/{file}": sizes[file] for file in files}
        self._stored: dict[str, _Stored] = {}
        for url, header in read_each(self._read_header, self._sizes).items():
            if twice := sorted(header.keys() & self._stored):
                raise InputError(f"{twice[0]} is in both {self._stored[twice[0]].url} and {url}; save the model again")
            self._stored |= header
        self.names = {name for name, stored in self._stored.items() if math.prod(stored.shape)}

    def require(self, name: str, shape: tuple[int, ...]) -> str:
        """Check that a tensor is there in full, with floats of this shape. Return the name that it has in its file."""
        if (name := self._stored_name(name)) not in self._stored:
            raise InputError(f"{self._folder} lacks the weight {name}, which its config.json calls for")
        url, start, end, dtype, found = self._stored[name]
        if dtype not in _DTYPES or found != shape:
            raise InputError(f"{name} in {url} is {dtype} {list(found)}, where floats of {list(shape)} belong")
        if end > self._sizes[url] or end - start != Declared(shape, _DTYPES[dtype]).bytes:
            raise InputError(f"{url} is truncated; download it again")
        return name

    def read(self, name: str, wanted: Sequence[np.ndarray]) -> np.ndarray:
        """Return a tensor's values at the rising indices that `wanted` has for each axis.

        It takes one request for each run of adjacent rows. Rows are read whole, whichever columns are wanted.
        """
        stored = self._stored[self._stored_name(name)]
        shape, along = (stored.shape, wanted) if len(wanted) > 1 else ((*stored.shape, 1), [*wanted, np.arange(1)])
        rows = np.ravel_multi_index(np.ix_(*along[:-1]), shape[:-1]).ravel()
        row_bytes = Declared(shape[-1:], _DTYPES[stored.dtype]).bytes
        data = b"".join(
            self._store.read_range(
                stored.url, stored.start + int(run[0]) * row_bytes, stored.start + (int(run[-1]) + 1) * row_bytes
            )
            for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        )
        if len(data) != len(rows) * row_bytes:
            raise InputError(f"{stored.url} is truncated; download it again")
        values = np.frombuffer(data, _DTYPES[stored.dtype]).reshape(len(rows), -1)
        return (values if len(along[-1]) == shape[-1] else values[:, along[-1]]).reshape([*map(len, wanted)])

    def _stored_name(self, name: str) -> str:
        return name if name in self._stored else name.removeprefix("transformer.")  # The original GPT-2 has no prefix.

    def _read_header(self, url: str) -> dict[str, _Stored]:
        try:
            length = int.from_bytes(self._store.read_range(url, 0, 8), "little")
            header = json.loads(self._store.read_range(url, 8, 8 + min(length, 10**8)))
        except ValueError:
            raise InputError(f"{url} is not a safetensors file; download it again") from None
        header.pop("__metadata__", None)
        found = {}
        for name, entry in header.items():
            start, end = (8 + length + offset for offset in entry["data_offsets"])
            found[name] = _Stored(url, start, end, entry["dtype"], tuple(entry["shape"]))
        return found


def write_tensors(folder: str, declared: Mapping[str, Declared], values: Iterator[np.ndarray]) -> None:
    """Write the tensors that `values` yields in the order of `declared`, and check that they read back."""
    ends = itertools.accumulate(each.bytes for each in declared.values())
    groups = itertools.groupby(zip(declared, ends, strict=True), lambda each: (each[1] - 1) // _FILE_BYTES)
    shards = [[name for name, _ in group] for _, group in groups]
    file_of: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file_name = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else _SINGLE
        file_of |= dict.fromkeys(names, file_name)
        with write_checked(f"{folder}/{file_name}") as file:
            file.write(_header_for({name: declared[name] for name in names}))
            for name in names:
                write_values(file, next(values).astype(declared[name].dtype, copy=False))
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(each.bytes for each in declared.values())}, "weight_map": file_of}
        store_for(folder).write(f"{folder}/{_INDEX}", json.dumps(index, indent=1).encode())
    written = TensorFiles(folder)
    for name, each in declared.items():
        written.require(name, each.shape)


def write_values(file: CheckedFile | IO[bytes], values: np.ndarray) -> None:
    """Write an array's values in C order, a few rows at a time, so that a transposed one is never copied whole."""
    values = np.atleast_1d(values)
    step = max(_VALUES_PER_WRITE // max(math.prod(values.shape[1:]), 1), 1)
    for start in range(0, len(values), step):
        file.write(values[start : start + step].tobytes())


def _header_for(declared: Mapping[str, Declared]) -> bytes:
    codes, start = {np.dtype(dtype): code for code, dtype in _DTYPES.items()}, 0
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    for name, each in declared.items():
        offsets = [start, start + each.bytes]
        header[name] = {"dtype": codes[np.dtype(each.dtype)], "shape": each.shape, "data_offsets": offsets}
        start += each.bytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
