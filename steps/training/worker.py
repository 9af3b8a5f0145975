"""What the worker of a training step does around the training loop."""

import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from executor import Preempted, current_attempt
from executor.process.credentials import Credentials
from executor.records.state import read_state
from executor.records.status import attempts_at
from infra import ResourceConfig
from infra.signing import adopt_key
from infra.units import plural
from steps.config.resolved_run import ResolvedRun
from steps.formats.run_encoding import keep_encoding
from steps.formats.run_result import RunResult, require_result
from steps.formats.skipped_steps import SKIPPED
from steps.formats.spikes_file import branch_around, describe_spikes, read_spikes
from steps.formats.summary_file import write_summary
from steps.formats.time_spent import (
    LOST,
    LOST_TO_ERRORS,
    START_UP,
    UNMEASURED,
    Stopwatch,
    describe_seconds,
    read_seconds,
    write_seconds,
)
from steps.formats.tokens.pair_places import write_places
from steps.training.checks.epochs import check_epochs
from steps.training.own_code.stored_blocks import prepare_to_store
from steps.training.replay import after_replay, train_after_replay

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
    attempt = current_attempt()
    stopwatch = Stopwatch(earlier := _seconds_before(run.folder))
    check_epochs(run.data)
    attempt.doing("loading JAX and the data")
    gc.set_threshold(50_000)  # Importing and tracing make many objects, and little garbage.
    join_gang(run.resources, compile_cache=run.compile_cache)
    import jax

    from steps.core.loop.main_loop import Control

    if jax.process_index() == 0:
        write_seconds(run.folder, earlier)
        write_places(run.folder, run.data.mixture)
    store_code = prepare_to_store(run.update.model) if run.update.model.has_own_block else None

    def progress(steps: int, note: str, step: int, row: dict[str, Any]) -> None:
        figures = f"loss {row['train/loss']:.3f}, {row['throughput/tokens_per_second']:,.0f} tokens/s"
        attempt.progress(step, steps, note + figures)

    def commit(step: int, checkpoints: list[str]) -> None:
        attempt.commit(step, checkpoints)
        write_seconds(run.folder, stopwatch.seconds)

    control = Control(
        attempt=attempt.epoch,
        checkpoints=attempt.checkpoint.data if attempt.checkpoint else [],
        commit=commit,
        should_stop=attempt.catch_stop(),
        progress=partial(progress, run.timetable.steps, ""),
        steps_to_keep=attempt.held_checkpoints,
        doing=attempt.doing,
        changed=attempt.carried_over,
        before_result=lambda: _keep_with_weights(after_replay(run), store_code),
        stopwatch=stopwatch,
    )
    in_replay = partial(progress, run.start.branch.step if run.start.branch else 0, "replaying its parent, ")
    if (outcome := train_after_replay(run, control, in_replay)) == "stopped":
        raise Preempted
    attempt.outcome = outcome
    if jax.process_index() == 0:  # That process wrote the result. On a TPU slice it need not be rank 0.
        write_seconds(run.folder, seconds := stopwatch.seconds)
        write_summary(run.folder, [*_summary_of(run, require_result(run.folder)), describe_seconds(seconds)])


def _seconds_before(folder: str) -> dict[str, float]:
    """Account for all earlier attempts. Each has stored its times at its start and at each of its checkpoints."""
    attempts = attempts_at(folder, state) if (state := read_state(folder)) else []
    in_all, stored = sum(each.seconds or 0 for each in attempts), read_seconds(folder)
    if stored is None and current_attempt().checkpoint:
        return {UNMEASURED: in_all}
    seconds, cause = stored or {}, attempts[-1].cause if attempts else "done"
    rest = {"done": START_UP, "error": LOST_TO_ERRORS}.get(cause, LOST)
    return seconds | {rest: seconds.get(rest, 0) + max(in_all - sum(seconds.values()), 0)}


def _keep_with_weights(run: ResolvedRun, store_code: Callable[[str], None] | None) -> None:
    keep_encoding(run)
    if store_code:
        store_code(run.folder)


def _summary_of(run: ResolvedRun, result: RunResult) -> Iterator[str]:
    shown = [metric for metric in _IN_SUMMARY if result.metrics.get(metric) is not None]
    figures = [f"{metric} {result.metrics[metric]:.4f}" for metric in shown]
    yield ", ".join([f"{run.tracking.name}: {result.outcome} at step {result.step:,}", *figures])
    if (skipped := result.metrics.get(SKIPPED)) is not None:
        yield f"the optimizer skipped {plural(int(skipped), 'step')}"
    yield from describe_spikes(spikes := read_spikes(run.folder))
    state = read_state(run.folder)
    if branch := branch_around(state.name if state else run.tracking.name, spikes, is_finished=True):
        yield f"to train on without those batches: {branch}"
