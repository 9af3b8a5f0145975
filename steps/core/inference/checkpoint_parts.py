"""Read the arrays of a checkpoint part by part, such as one layer at a time.

A checkpoint stores an array in compressed chunks, each of which usually has a slice of every layer. So an array is
first unpacked into a temporary file, chunk by chunk, and each chunk is read from the store only once.
"""

import itertools
import json
import math
import tempfile
import weakref
from typing import Any

import numpy as np
import tensorstore
from orbax.checkpoint._src.serialization import tensorstore_utils

from infra import InputError
from infra.storage import store_for
from steps.core.loop.checkpoints import must_match, require_intact
from steps.core.loop.orbax_paths import path_for_orbax
from steps.formats.huggingface.tensor_files import write_values


class CheckpointParts:
    """A checkpoint whose files have been found intact."""

    def __init__(self, folder: str) -> None:
        require_intact(folder)
        self._folder = folder
        self._about = json.loads(store_for(folder).read(f"{folder}/state/_METADATA") or b"")

    def open(self, name: str, shape: tuple[int, ...], dtype: Any) -> "UnpackedArray":
        """Vocabulary padding is cut to fit `shape`."""
        if str((name,)) not in self._about["tree_metadata"]:
            raise InputError(f"{self._folder} has no {name}, so it is of another model; redo that run with --force")
        spec = tensorstore_utils.ArrayReadSpec(
            f"{path_for_orbax(self._folder)}/state",
            name,
            use_zarr3=self._about.get("use_zarr3", False),
            use_ocdbt=self._about.get("use_ocdbt", True),
        )
        stored = tensorstore.open(spec.json, read=True, context=tensorstore_utils.get_ts_context()).result()
        if stored.shape != shape and (must_match(name) or stored.ndim != len(shape)):
            raise InputError(
                f"{name} in {self._folder} is {list(stored.shape)}, and the model has {list(shape)}; "
                "redo that run with --force"
            )
        return UnpackedArray(stored, shape, dtype, name)


class UnpackedArray:
    """An array in a temporary file, which goes when this object does."""

    def __init__(self, stored: Any, shape: tuple[int, ...], dtype: Any, name: str) -> None:
        self._shape, self._dtype, self._stored_dtype = shape, dtype, stored.dtype.numpy_dtype
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._chunks: list[tuple[tuple[range, ...], int]] = []  # The indices of each, and where it starts in the file.
        chunk = stored.chunk_layout.read_chunk.shape or ()  # A scalar has none.
        along = [
            [range(min(size, wanted))[start : start + step] for start in range(0, min(size, wanted), step)]
            for size, wanted, step in zip(stored.shape, shape, chunk, strict=True)
        ]
        with open(self._file.fileno(), "wb", closefd=False) as file:
            for box in itertools.product(*along):
                self._chunks.append((box, file.tell()))
                _unpack(stored[_slices(box)].read().result(), file, name)

    def read(self, at: tuple[int, ...]) -> np.ndarray:
        """Return the array at an index along its first axes."""
        part = np.zeros(self._shape[len(at) :], self._dtype)
        for box, start in self._chunks:
            outer, inner = box[: len(at)], box[len(at) :]
            if all(index in indices for index, indices in zip(at, outer, strict=True)):
                number = 0
                for index, indices in zip(at, outer, strict=True):
                    number = number * len(indices) + index - indices.start
                count = math.prod(map(len, inner))
                self._file.seek(start + number * count * self._stored_dtype.itemsize)
                part[_slices(inner)] = np.fromfile(self._file, self._stored_dtype, count).reshape([*map(len, inner)])
        return part


def _slices(box: tuple[range, ...]) -> tuple[slice, ...]:
    return tuple(slice(indices.start, indices.stop) for indices in box)


def _unpack(chunk: np.ndarray, file: Any, name: str) -> None:
    try:
        write_values(file, chunk.reshape(-1))
        file.flush()
    except OSError as error:
        raise InputError(
            f"an export unpacks one weight at a time into {tempfile.gettempdir()}, and cannot write {name} there "
            f"({error.strerror}); set TMPDIR to a folder with more room"
        ) from None
