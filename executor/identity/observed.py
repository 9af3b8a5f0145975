"""What a step was seen to use as it ran: files, folders, variables and packages. Each has a key and a text.

A key is a kind and a name, such as "file blocked.txt". A worker takes the text at the moment of use, and a plan takes
it again. A file is named as the step named it, but relative to the project or the prefix if it lies in one of them.
"""

import contextlib
import functools
import glob
import hashlib
import json
import os
import re
import stat
from collections.abc import Collection, Iterable, Mapping

from executor.identity.local_files import file_digest
from executor.identity.modules import project_folder
from executor.identity.texts import digest_text
from executor.secrets import has_secret_name, is_credential, without_secrets
from infra import open_file
from infra.storage.schemes import is_remote

Stamp = tuple[int, int, int, int]  # A file's size, the times when its content and its inode changed, and its inode.

FILE, FOLDER, GLOB, VARIABLE, PACKAGE = "file", "folder", "glob", "variable", "package"
WORKING_FOLDER = "working folder"  # The key of where the step ran, from the project. Relative names start there.
PROJECT, PREFIX = "{project}", "{prefix}"

ABSENT, NOT_SET = "(absent)", "(not set)"
LOOKED_FOR = "(looked for)"  # The step asked whether it exists. That counts once it is there and has any content.
UNSURE = "(written by the step or by another)"
SECRET = "(a credential)"
UNSTEADY = "(changed while it ran)"
ELSEWHERE = " (on another host)"  # Ends the text of what the driver cannot look at.

_LARGEST_HASHED_BYTES = 2**30  # A larger file goes by its size and its time of change.
_LARGEST_KEY_FILE_BYTES = 2**13
# These say where a step runs, and not what it computes.
_OF_THE_MACHINE = re.compile(
    r"HOME|USER|LOGNAME|HOSTNAME|PWD|OLDPWD|SHELL|TERM|COLUMNS|LINES|TMP|TEMP|TMPDIR|PATH|LD_LIBRARY_PATH|VIRTUAL_ENV"
    r"|PYTHONPATH|CUDA_VISIBLE_DEVICES|HF_HOME|\w+_NUM_THREADS|\w*_(?:PROXY|proxy)"
    r"|(?:XDG|SSH|RAY|TPU|MEGASCALE|STEPSTONE|PYTEST)_\w+|SLURM_(?!ARRAY_TASK_ID)\w+"
)


def describes_machine(variable: str) -> bool:
    return _OF_THE_MACHINE.fullmatch(variable) is not None


def variable_text(name: str, variables: Mapping[str, str]) -> str:
    """Return a digest of a variable, since its value may be a secret that nothing recognises."""
    if name not in variables:
        return NOT_SET
    return SECRET if is_credential(name, variables[name]) else digest_text("variable", _digest(variables[name]))


def text_of(kind: str, path: str) -> str:
    """Describe a file, a folder or a glob as it is now."""
    try:
        if kind == GLOB:
            return _digest_of_names(glob.glob(path, recursive=True), os.path.dirname(re.split(r"[*?[]", path)[0]))
        if kind == FOLDER:
            return _digest_of_names(os.listdir(path), "")
        return _object_text(path) if is_remote(path) else _file_text(path, stamp_of(path))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return ABSENT


def stamp_of(path: str) -> Stamp:
    about = os.stat(path)
    if not stat.S_ISREG(about.st_mode):
        raise IsADirectoryError(path)
    return about.st_size, about.st_mtime_ns, about.st_ctime_ns, about.st_ino


def is_same(one: str, other: str) -> bool:
    """Whether two texts of one key agree. A credential agrees with anything, and a file's stamp does not count."""
    return SECRET in (one, other) or _essence(one) == _essence(other)


def is_marked(key: str, unversioned: Collection[str]) -> bool:
    name = shown_name(key)
    return any(name == mark or name.startswith(f"{mark.rstrip('/')}/") for mark in map(os.path.normpath, unversioned))


def shown_name(key: str) -> str:
    return key.partition(" ")[2].removeprefix(f"{PROJECT}/").removeprefix(f"{PREFIX}/")


def present_text(key: str, used: Mapping[str, str], prefix: str, variables: Mapping[str, str]) -> str:
    """Return what a key stands for now. That is its text in `used` if nothing has changed, or if nobody can tell."""
    kind, _, name = key.partition(" ")
    if (recorded := used[key]).endswith(ELSEWHERE) or recorded == UNSURE or key == WORKING_FOLDER:
        return recorded
    if kind == VARIABLE:
        text = variable_text(name, variables)
    elif kind == PACKAGE:
        text = package_version(name) or ABSENT
    else:
        path = path_of(name, prefix, used.get(WORKING_FOLDER, "."))
        if recorded == LOOKED_FOR and not (os.path.isfile(path) and os.path.getsize(path)):
            return recorded
        with contextlib.suppress(OSError):
            if kind == FILE and recorded.endswith(_stamp_text(stamp_of(path))):
                return recorded
        try:
            text = text_of(kind, path)
        except PermissionError:
            return recorded
        if text == ABSENT and name.startswith(PREFIX):  # Cleaning up an output changes nothing that was made from it.
            return recorded
    return recorded if is_same(recorded, text) else text


def path_of(name: str, prefix: str, working_folder: str = ".") -> str:
    if name.startswith((PROJECT, PREFIX)):
        return (
            os.path.normpath(project_folder() + name.removeprefix(PROJECT))
            if name.startswith(PROJECT)
            else (prefix + name.removeprefix(PREFIX))
        )
    as_then = os.path.normpath(os.path.join(project_folder(), working_folder, name))
    return as_then if not is_remote(name) and not _exists(name) and _exists(as_then) else name


def package_version(module: str) -> str | None:
    """Return the version of the installed package, or packages, that a top-level module belongs to."""
    import importlib.metadata

    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(module)
    names = sorted(set(_distributions().get(module, ())))
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return ", ".join(map(importlib.metadata.version, names)) or None
    return None


@functools.cache
def _distributions() -> Mapping[str, list[str]]:
    import importlib.metadata

    return importlib.metadata.packages_distributions()


def _exists(pattern: str) -> bool:
    return os.path.exists(pattern) or next(glob.iglob(pattern, recursive=True), None) is not None


@functools.lru_cache(maxsize=4096)
def _file_text(path: str, stamp: Stamp) -> str:
    size, changed, *_ = stamp
    if size > _LARGEST_HASHED_BYTES:
        digest = _digest(f"{size} {changed // 10**9}")
    elif size > _LARGEST_KEY_FILE_BYTES:
        digest = file_digest(path)[:12]
    else:
        with open(path, "rb") as file:
            content = file.read().decode(errors="surrogateescape")
        name = os.path.basename(path).lstrip(".").partition(".")[0]
        if len(content.split()) == 1 and is_credential(re.sub("key$", "token", name), content.strip()):
            return SECRET
        digest = _digest(without_secrets(content, is_compared=True) if has_secret_name(content) else content)
    return digest_text("file", digest) + _stamp_text(stamp)


def _object_text(url: str) -> str:
    with open_file(url, "rb") as file:
        details = file.details  # type: ignore[attr-defined]
    return digest_text("file", _digest(details.get("crc32c") or details.get("etag") or details["ETag"]))


def _stamp_text(stamp: Stamp) -> str:
    return " @{}-{}-{}-{}".format(*stamp)


def _essence(text: str) -> str:
    return text.removesuffix(ELSEWHERE).partition(" @")[0]


def _digest_of_names(paths: Iterable[str], top: str) -> str:
    names = (path.removeprefix(top).lstrip("/") for path in paths)
    return digest_text(
        "names", _digest(json.dumps(sorted(n for n in names if not re.search(r"(^|/)(\.|__pycache__)", n))))
    )


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:12]
