"""Sign data with a key that only this user has, to tell later whether the user's own runs wrote it."""

import contextlib
import fcntl
import functools
import hashlib
import hmac
import os

_adopted_key: bytes | None = None


def adopt_key(key: bytes) -> None:
    """Make a worker sign as its driver does. Its own host may have another home folder, or none."""
    global _adopted_key
    _adopted_key = key


def signing_key() -> bytes:
    """Return the driver's key in a worker, and elsewhere `STEPSTONE_SIGNING_KEY` or the key in the user's home."""
    if given := _adopted_key or os.fsencode(os.environ.get("STEPSTONE_SIGNING_KEY", "").strip()):
        return given
    return _key_in(f"{os.environ.get('XDG_CONFIG_HOME') or os.path.expanduser('~/.config')}/stepstone")


def signature(purpose: str, data: bytes) -> str:
    """Return 64 hex digits. A signature that was made for one `purpose` is not valid for another."""
    signer = hmac.new(signing_key(), f"{purpose}\0".encode(), hashlib.sha256)
    signer.update(data)
    return signer.hexdigest()


def is_signed(purpose: str, data: bytes, claimed: bytes) -> bool:
    return hmac.compare_digest(signature(purpose, data).encode(), claimed)


@functools.cache
def _key_in(folder: str) -> bytes:
    """Read the key, and make it first if there is none. Without a writable home, a key lasts only for this process."""
    path, fresh = f"{folder}/signing-key", os.urandom(32).hex().encode()
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if key := file.read().strip():
            return key
    with contextlib.suppress(OSError):
        os.makedirs(folder, 0o700, exist_ok=True)
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            if key := file.read().strip():  # Another process was first.
                return key
            file.write(fresh + b"\n")
    return fresh
