"""Who made a result, and what somebody else needs to repeat it: the command, the commit, the edits and the packages."""

import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from executor.graph import Node
from executor.identity.modules import OWN_PACKAGES, OWN_ROOT
from executor.records.diffs import write_diff
from executor.secrets import without_secrets, without_secrets_in_flags
from infra import machine

_PACKAGES = ("stepstone", "jax", "jaxlib", "optax", "orbax-checkpoint", "equinox", "numpy", "tokenizers", "ray")
_DIFF = ("diff", "--no-color", "--no-ext-diff", "--no-textconv", "--src-prefix=a/", "--dst-prefix=b/")
_OWN_FOLDERS = tuple(f"{os.path.realpath(OWN_ROOT)}/{package}/" for package in OWN_PACKAGES)
_MOST_NAMED = 100


class Provenance:
    """Reads the repository once, when it is made. `modules` are the files of the user's own code."""

    def __init__(self, prefix: str, mask: Callable[[str], str], modules: list[str]) -> None:
        self._prefix, self._mask = prefix, mask
        self._script = script = getattr(sys.modules["__main__"], "__file__", None)
        root = _git(os.path.dirname(os.path.abspath(script)) if script else os.getcwd(), "rev-parse", "--show-toplevel")
        self.commit = root and _git(root, "rev-parse", "HEAD")
        self._root, self._by_files = root, dict[frozenset[str], dict[str, Any]]()
        self._edits = _uncommitted_edits(root, [*filter(None, (script, *modules))]) if root and self.commit else {}
        is_dirty = bool(self._edits) if self.commit else None
        # Where the code came without its `.git`, a variable can give what `git describe --always --dirty` printed.
        if described := os.environ.get("STEPSTONE_GIT_COMMIT"):
            self.commit, is_dirty, self._edits = described.removesuffix("-dirty"), described.endswith("-dirty"), {}
        self._shared = {
            "who": machine.whoami(),
            "command": without_secrets_in_flags([mask(argument) for argument in sys.argv]),
            "python_command": without_secrets_in_flags([mask(argument) for argument in sys.orig_argv[1:] if script]),
            "folder": os.path.relpath(os.getcwd(), root) if root else None,
            "git_commit": self.commit or None,
            "git_dirty": is_dirty,
            "git_diff": None,
            "python": sys.version.split()[0],
            "packages": package_versions(),
        }

    def of(self, node: Node) -> dict[str, Any]:
        """Only the edits to the script and to the code that the step reaches are stored. The others are named."""
        if not self._edits:
            return self._shared
        reached = [*node.reach.files, *filter(None, [self._script])]
        names = {os.path.relpath(os.path.realpath(file), self._root) for file in reached}
        if node.reach.stepstone:
            names |= {name for name in self._edits if f"{self._root}/{name}".startswith(_OWN_FOLDERS)}
        shown = frozenset(name for name in names if self._edits.get(name))
        if shown not in self._by_files:
            diff = without_secrets(self._mask("".join(self._edits[name] for name in sorted(shown))))
            others = sorted(self._edits.keys() - shown)[:_MOST_NAMED]
            stored = write_diff(self._prefix, diff) if diff else None
            self._by_files[shown] = self._shared | {"git_diff": stored, "other_edits": others}
        return self._by_files[shown]


def package_versions() -> dict[str, str]:
    """Return the version of each installed package that can bear on a result."""
    import importlib.metadata

    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {name: each.version for name, each in found.items() if each}


def _uncommitted_edits(root: str, files: list[str]) -> dict[str, str]:
    """Return each edited file by its name in the repository. It has its diff if it is code, and otherwise no text."""
    inside = [f":(literal){path}" for path in map(os.path.realpath, files) if path.startswith(f"{root}/")]
    code = {path.removeprefix(f":(literal){root}/") for path in inside}
    edits = {}
    for name in _names(_git(root, "diff", "--name-only", "--no-renames", "-z", "HEAD")):
        is_code = name in code or (name.endswith(".py") and f"{root}/{name}".startswith(_OWN_FOLDERS))
        edits[name] = f"{_git(root, *_DIFF, 'HEAD', '--', f':(literal){name}')}\n" if is_code else ""
    for name in _names(_git(root, "ls-files", "-z", "--others", "--exclude-standard", "--", *inside) if inside else ""):
        edits[name] = f"{_git(root, *_DIFF, '--no-index', '--', os.devnull, name)}\n"
    return edits


def _names(listing: str | None) -> list[str]:
    return [name for name in (listing or "").split("\0") if name]


def _git(folder: str, *arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", "--no-optional-locks", *arguments], cwd=folder, capture_output=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return None
    # The status 1 of a diff means that there is a difference.
    return done.stdout.decode(errors="replace").removesuffix("\n") if done.returncode in (0, 1) else None
