"""Run experiments as graphs of cached steps."""

from executor.api import Results, RunFailed, StepResult, run_steps
from executor.hooks import Hooks
from executor.identity.equivalence import declare_equivalent
from executor.main import executor_main
from executor.process.attempt import Attempt, Preempted, current_attempt, spread
from executor.search import Decision, Finished, search_step
from executor.step import (
    THIS_OUTPUT_PATH,
    ExecutorStep,
    InputName,
    ensure_versioned,
    local_input,
    output_path_of,
    this_output_path,
    unversioned,
    unwrap_versioned_value,
    versioned,
)
from infra import (
    IdentityConfig,
    InputError,
    ResourceConfig,
    added_field,
    identity_field,
    open_file,
    recorded_field,
    runtime_field,
)

__all__ = [
    "THIS_OUTPUT_PATH",
    "Attempt",
    "Decision",
    "ExecutorStep",
    "Finished",
    "Hooks",
    "IdentityConfig",
    "InputError",
    "InputName",
    "Preempted",
    "ResourceConfig",
    "Results",
    "RunFailed",
    "StepResult",
    "added_field",
    "current_attempt",
    "declare_equivalent",
    "ensure_versioned",
    "executor_main",
    "identity_field",
    "local_input",
    "open_file",
    "output_path_of",
    "recorded_field",
    "run_steps",
    "runtime_field",
    "search_step",
    "spread",
    "this_output_path",
    "unversioned",
    "unwrap_versioned_value",
    "versioned",
]
