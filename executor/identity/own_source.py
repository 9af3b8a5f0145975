"""Stepstone's own source: a digest of all of it, and the uncommitted edits in a checkout."""

import functools
import hashlib
import importlib.util
import os
from collections.abc import Iterable

from executor.identity import syntax
from executor.identity.modules import OWN_PACKAGES, OWN_ROOT, ModuleSource, is_installed


class OwnSource:
    """Stepstone's source files as of planning. Definitions have dotted names, such as `steps.runs.config_of`."""

    def __init__(self) -> None:
        self._files = dict(sorted(_read_files()))
        self._edits: dict[frozenset[syntax.Name], dict[str, str]] = {}
        content = b"\0".join(part for file, data in self._files.items() for part in (os.fsencode(file), data))
        self.digest = hashlib.sha256(content).hexdigest()[:16]

    @functools.cached_property
    def sources(self) -> dict[str, ModuleSource]:
        found = {}
        for file, data in self._files.items():
            folders = [f"{OWN_ROOT}/{os.path.dirname(file)}"] if file.endswith("/__init__.py") else None
            found[_module_of(file)] = ModuleSource(f"{OWN_ROOT}/{file}", importlib.util.decode_source(data), folders)
        return found

    def edits_reached_from(self, names: Iterable[syntax.Name]) -> dict[str, str]:
        """Return the digest of each definition that these names reach and that differs from the last commit."""
        if not (start := frozenset(names)) or not self._edited:
            return {}
        if start not in self._edits:
            found = syntax.reached(start, self._followed_index)
            places = [(module, dotted[0]) for (module, dotted), index in found if index]
            reached = {f"{module}.{part}" for module, name in places for part in (name, syntax.SIDE_EFFECTS)}
            self._edits[start] = {name: digest for name, digest in self._edited.items() if name in reached}
        return self._edits[start]

    def digest_of(self, definition: str) -> str:
        module, _, name = definition.rpartition(".")
        return index.digest_of(name) if (index := self._index(module)) else ""

    def _followed_index(self, module: str) -> syntax.ModuleIndex | None:
        index = self._index(module)
        return None if index and "NOT_FOLLOWED_FOR_DRIFT" in index.names else index

    def _index(self, module: str) -> syntax.ModuleIndex | None:
        source = self.sources.get(module)
        return source and syntax.index_of(source.text, _package_of(module, source))

    @functools.cached_property
    def _edited(self) -> dict[str, str]:
        """The digest of each definition edited since the last commit. Empty unless Stepstone runs from a checkout."""
        listing = b"" if is_installed(OWN_ROOT) else _git("ls-tree", "-r", "-z", "HEAD", "--", *OWN_PACKAGES)
        entries = (os.fsdecode(entry).split(maxsplit=3) for entry in listing.split(b"\0") if entry)
        if not (committed := {file: blob for _, _, blob, file in entries}):
            return {}
        edited = {}
        for file, data in self._files.items():
            if committed.get(file) != hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest():
                module = _module_of(file)
                text = (
                    importlib.util.decode_source(_git("cat-file", "blob", committed[file])) if file in committed else ""
                )
                package = _package_of(module, self.sources[module])
                old, new = syntax.index_of(text, package), syntax.index_of(self.sources[module].text, package)
                for name in old.names | new.names:
                    if old.digest_of(name) != (digest := new.digest_of(name)):
                        edited[f"{module}.{name}"] = digest
        return dict(sorted(edited.items()))


def _read_files() -> Iterable[tuple[str, bytes]]:
    for package in OWN_PACKAGES:
        for folder, folders, names in os.walk(f"{OWN_ROOT}/{package}"):
            folders[:] = [name for name in folders if name.isidentifier() and name != "__pycache__"]
            for name in names:
                if name.endswith(".py") and name.removesuffix(".py").isidentifier():
                    with open(f"{folder}/{name}", "rb", buffering=0) as file:
                        yield f"{folder}/{name}".removeprefix(f"{OWN_ROOT}/"), file.read()


def _module_of(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _package_of(module: str, source: ModuleSource) -> str:
    return module if source.folders else module.rpartition(".")[0]


def _git(*arguments: str) -> bytes:
    """Run git and return its output, or nothing if git or the repository is missing."""
    import subprocess

    try:
        return subprocess.run(["git", *arguments], cwd=OWN_ROOT, capture_output=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return b""
