"""Compile a run's step for its hardware, in a process of its own, since a compiler is set up once and may abort."""

import functools
import json
import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from executor.process import pickling
from infra import InputError
from steps.config.resolved_run import UpdateRule
from steps.planner import Estimate
from steps.planner.hardware import GIB

_MOST_ERROR_CHARACTERS = 2000


def compile_elsewhere(rule: UpdateRule, estimate: Estimate, *, has_conversations: bool = False) -> dict[str, Any]:
    """Return `compiled_memory_gib`, the program's `kernels` and its `missing_kernels`, or else `compiler_error`."""
    # The seed does not change the size of a step, so all seeds of a run are compiled once.
    found = _ask(pickling.dumps((replace(rule, seed=0), estimate, has_conversations)))
    if "input_error" in found:
        raise InputError(found["input_error"])
    return dict(found)


def summarise_compiled(found: dict[str, Any], estimate: Estimate) -> str:
    hardware = estimate.stages[0].hardware
    if "compiler_error" in found:
        return f"it does not compile for {hardware.name}: {found['compiler_error']}"
    gib, limit = found["compiled_memory_gib"], hardware.memory_bytes / GIB
    room = f"{gib:.3g} GiB a device" + (f", which is more than its {limit:.3g}" if gib > limit else "")
    kernels = " and ".join(found["kernels"]) or "no fused kernels"
    return "; ".join([f"{room} on {hardware.name}, with {kernels}", *found["missing_kernels"]])


@functools.cache
def _ask(question: bytes) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.json")
        done = subprocess.run(
            [sys.executable, "-c", f"import {__name__} as module; module._answer()", str(answer)],
            input=question,
            capture_output=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"},
        )
        if answer.exists():
            return json.loads(answer.read_text())
    last_words = done.stderr.decode(errors="replace").strip()[-_MOST_ERROR_CHARACTERS:]
    return {"compiler_error": last_words or f"the compiler ended with status {done.returncode}"}


def _answer() -> None:
    from steps.core.update.cross_compile import compile_step, describe_compiled

    try:
        found = describe_compiled(compile_step(*pickle.load(sys.stdin.buffer)))
    except InputError as error:
        found = {"input_error": str(error)}
    except Exception as error:  # This is the compiler's verdict, or that of a user's block.
        found = {"compiler_error": f"{type(error).__name__}: {error}"[:_MOST_ERROR_CHARACTERS]}
    Path(sys.argv[1]).write_text(json.dumps(found))
