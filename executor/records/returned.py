"""What a step's function returned, which is kept if it is JSON data."""

from typing import Any

from executor.records import layout
from executor.records.state import Result
from executor.secrets import credential_remover, without_keys
from infra.storage import store_for

FILE_PREFIX = "value-"


class _NotJson(Exception):
    pass


def encode_value(value: Any) -> tuple[bytes, str | None]:
    """Return the bytes to store, which are none for None. If JSON would not give the value back, also say why."""
    try:
        return b"" if value is None else layout.encode({"value": _as_json(value)}), None
    except _NotJson as error:
        return b"", str(error)
    except (RecursionError, ValueError):
        return b"", "it contains itself, or a number of thousands of digits"


def write_value(path: str, result: Result, encoded: bytes) -> None:
    store_for(path).write(_url(path, result), encoded)


def read_value(path: str, result: Result) -> Any:
    if not result.has_value:
        return None
    url = _url(path, result)
    return layout.decode(store_for(url).read(url) or b"", url)["value"]


def _url(path: str, result: Result) -> str:
    return f"{layout.meta_folder(path)}/{FILE_PREFIX}{result.id}"


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        if odd := [key for key in value if not isinstance(key, str)]:
            raise _NotJson(f"it has a key of type {type(odd[0]).__name__}")
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if getattr(value, "shape", None) == () and hasattr(value, "item"):  # This is one number of NumPy's or JAX's.
        value = value.item()
    if isinstance(value, str) and without_keys(credential_remover()(value)) != value:
        raise _NotJson("it holds a credential")
    if not isinstance(value, str | int | float | None):
        raise _NotJson(f"it holds a value of type {type(value).__name__}")
    return value
