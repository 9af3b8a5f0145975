"""Which of a step's checkpoints other steps start from. A hold is a small file beside that step's state."""

import hashlib

from executor.records import layout
from infra.storage import read_each, store_for

_MARK = "hold-"


def hold(path: str, checkpoint: int, holder_key: str) -> None:
    name = f"{_MARK}{checkpoint}-{hashlib.sha256(holder_key.encode()).hexdigest()[:12]}"
    store_for(path).write(f"{layout.meta_folder(path)}/{name}", layout.encode({"holder": holder_key}))


def held_checkpoints(path: str) -> set[int]:
    return {int(url.rsplit("-", 2)[1]) for url in _holds(path)}


def holders(path: str) -> list[str]:
    found = read_each(store_for(path).read, _holds(path))
    return [layout.decode(data, url)["holder"] for url, data in found.items() if data]


def _holds(path: str) -> list[str]:
    folder = layout.meta_folder(path)
    names = store_for(path).children(folder).files
    return [f"{folder}/{name}" for name in names if name.startswith(_MARK) and "." not in name]
