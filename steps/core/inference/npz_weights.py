"""Save weights as NumPy's .npz, one matrix at a time."""

import zipfile
from typing import IO, Any, cast

import numpy as np

from infra.storage.checked_writes import write_checked
from steps.core.axes import by_name
from steps.core.model.huggingface.saving import OpenWeight, ReadPart
from steps.core.model.parts import Weights
from steps.formats.huggingface.tensor_files import write_values


def save_npz(url: str, shapes: Weights, open_weight: OpenWeight) -> None:
    with write_checked(url) as file, zipfile.ZipFile(cast(IO[bytes], file), "w") as archive:
        for name, like in by_name(shapes).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                _write_array(entry, like, open_weight(name))


def _write_array(entry: IO[bytes], like: Any, read: ReadPart) -> None:
    header = {"descr": np.lib.format.dtype_to_descr(like.dtype), "fortran_order": False, "shape": like.shape}
    np.lib.format.write_array_header_1_0(entry, header)
    for at in np.ndindex(like.shape[:-2]):
        write_values(entry, read(at))
