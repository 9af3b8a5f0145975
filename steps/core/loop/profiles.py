"""Capture a JAX profile of some steps into a run's folder."""

import tempfile
from pathlib import Path

import jax

from infra.storage import store_for


class Profile:
    """It is captured from when it is made. JAX cannot write to every store, so it goes through a local folder."""

    def __init__(self) -> None:
        self._local = tempfile.TemporaryDirectory()
        jax.profiler.start_trace(self._local.name)

    def save(self, folder: str) -> None:
        """Each host writes files of its own."""
        jax.profiler.stop_trace()
        with self._local as local:
            for file in filter(Path.is_file, Path(local).rglob("*")):
                store_for(folder).write(f"{folder}/{file.relative_to(local)}", file.read_bytes())
