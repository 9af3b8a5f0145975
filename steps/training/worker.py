"""What the worker of a training step does around the training loop."""

import gc
from collections.abc import Callable
from typing import Any

from executor import Preempted, current_attempt
from executor.process.credentials import Credentials
from infra import ResourceConfig
from infra.signing import adopt_key
from steps.config.resolved_run import ResolvedRun
from steps.formats.run_encoding import keep_encoding
from steps.formats.run_result import RunResult, require_result
from steps.formats.summary_file import write_summary
from steps.training.checks.epochs import check_epochs
from steps.training.own_code.stored_blocks import prepare_to_store

_IN_SUMMARY = (
    "train/loss",
    "train/accuracy",
    "eval/loss",
    "eval/bpb",
    "eval/objective",
    "eval/margin",
    "eval/accuracy",
)


def join_gang(resources: ResourceConfig, *, compile_cache: str | None = None) -> None:
    """Start JAX on `resources`, joined with the step's other hosts. Call this in a step that you write yourself."""
    from steps.core.mesh.hosts import start_jax

    attempt = current_attempt()
    start_jax(
        resources,
        coordinator=attempt.coordinator,
        hosts=attempt.hosts,
        rank=attempt.rank,
        certificate=adopt_credentials().certificate,
        compile_cache=compile_cache,
    )


def adopt_credentials() -> Credentials:
    """Make this worker sign code, and check signatures, with the key of the user who started it."""
    credentials = current_attempt()._job.credentials
    assert credentials
    adopt_key(credentials.signing_key)
    return credentials


def train_in_worker(run: ResolvedRun) -> None:
    attempt, model = current_attempt(), run.update.model
    check_epochs(run.data)
    attempt.doing("loading JAX and the data")
    gc.set_threshold(50_000)  # Importing and tracing make many objects, and little garbage.
    join_gang(run.resources, compile_cache=run.compile_cache)
    import jax

    from steps.core.loop.main_loop import Control, train

    store_code = prepare_to_store(model) if model.has_own_block else None

    def progress(step: int, row: dict[str, Any]) -> None:
        figures = f"loss {row['train/loss']:.3f}, {row['throughput/tokens_per_second']:,.0f} tokens/s"
        attempt.progress(step, run.timetable.steps, figures)

    control = Control(
        attempt=attempt.epoch,
        checkpoints=attempt.checkpoint.data if attempt.checkpoint else [],
        commit=attempt.commit,
        should_stop=attempt.catch_stop(),
        progress=progress,
        steps_to_keep=attempt.held_checkpoints,
        doing=attempt.doing,
        changed=attempt.carried_over,
        before_result=lambda: _keep_with_weights(run, store_code),
    )
    if (outcome := train(run, control)) == "stopped":
        raise Preempted
    attempt.outcome = outcome
    if jax.process_index() == 0:  # That process wrote the result. On a TPU slice it need not be rank 0.
        write_summary(run.folder, [_summary_of(run.tracking.name, require_result(run.folder))])


def _keep_with_weights(run: ResolvedRun, store_code: Callable[[str], None] | None) -> None:
    keep_encoding(run)
    if store_code:
        store_code(run.folder)


def _summary_of(name: str, result: RunResult) -> str:
    shown = [metric for metric in _IN_SUMMARY if result.metrics.get(metric) is not None]
    figures = [f"{metric} {result.metrics[metric]:.4f}" for metric in shown]
    return ", ".join([f"{name}: {result.outcome} at step {result.step:,}", *figures])
