"""The training loop."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from typing import Literal

import jax
import numpy as np

from infra.storage import store_for
from steps.config.mixture import label_of
from steps.config.model.settings import ModelConfig
from steps.config.resolved_run import HeldOutScoring, ResolvedRun
from steps.config.run_length import TrainingSize
from steps.config.tracker_protocol import AttemptOutcome
from steps.core.batches.inputs import Batch
from steps.core.batches.reading import TrainingData, prefetched
from steps.core.loop.cadence import Cadence
from steps.core.loop.checkpoints import Checkpoints, Saved
from steps.core.loop.health import Health
from steps.core.loop.held_out import HeldOutSets
from steps.core.loop.metrics_log import MetricsLog
from steps.core.loop.monitor import Diverged, Monitor
from steps.core.loop.profiles import Profile
from steps.core.loop.shared_checksums import checksums_among
from steps.core.loop.spike_watch import SpikeWatch
from steps.core.loop.starting_point import starting_point, untrained_weights
from steps.core.loop.tallies import Tallies
from steps.core.mesh.hosts import Vote, wait_for_all_hosts
from steps.core.model.checks.causality import check_causality
from steps.core.update.fitting import trainer_that_fits
from steps.formats.metrics_file import Row, metrics_url, read_lines, to_line, without_layers
from steps.formats.outdated_scores import without_outdated_scores
from steps.formats.run_result import HeldOutText, Outcome, RunResult, read_result, write_result
from steps.formats.stored_adapter import StoredAdapter
from steps.formats.time_spent import Stopwatch
from steps.formats.tokens.cache_description import check_separators
from steps.formats.tokens.run_conversations import check_kinds, check_lengths
from steps.formats.tokens.token_reader import check_caches
from steps.planner.run_layout import describe_layout


@dataclass(frozen=True)
class Control:
    """The state and callbacks through which the caller follows and controls a run."""

    attempt: int = 1
    checkpoints: list[str] = field(default_factory=list)  # The names of the committed checkpoints.
    commit: Callable[[int, list[str]], None] = lambda step, checkpoints: None
    should_stop: Callable[[], bool] = lambda: False
    progress: Callable[[int, Row], None] = lambda step, row: None
    steps_to_keep: Callable[[], set[int]] = set  # The steps that other runs start from.
    doing: Callable[[str], None] = lambda what: None
    # The settings of the evaluation that have changed, each with the last step that was scored before it did.
    changed: dict[str, int] = field(default_factory=dict)
    before_result: Callable[[], None] = lambda: None  # It is called on one host, just before the result is written.
    stopwatch: Stopwatch = field(default_factory=Stopwatch)


def train(run: ResolvedRun, control: Control) -> Outcome | Literal["stopped"]:
    """Train from the newest checkpoint, or from the start. A run that is stopped has saved a checkpoint."""
    if control.changed and (earlier := read_result(run.folder)) and earlier.outcome == "diverged":
        return _update_diverged(earlier, run.scoring, control.changed)
    training = _Training(run, control)
    told: AttemptOutcome = "failed"
    try:
        outcome = training.to_its_end()
        told = "preempted" if outcome == "stopped" else outcome
    finally:
        training.log.end_tracking(told)
    wait_for_all_hosts()
    return outcome


def _update_diverged(result: RunResult, scoring: HeldOutScoring, changed: dict[str, int]) -> Outcome:
    """A run that has diverged has no weights to score again."""
    if jax.process_index() == 0:
        rows = without_outdated_scores(read_lines(result.folder), dict.fromkeys(changed, result.step))
        store_for(result.folder).write(metrics_url(result.folder), rows)
        write_result(result.with_scores({}, _held_out_text(scoring)))
    wait_for_all_hosts()
    return result.outcome


def _held_out_text(scoring: HeldOutScoring) -> HeldOutText:
    sets = {name: label_of(tokens) for name, tokens in scoring.sets.items()}
    return HeldOutText(sets, scoring.most_sequences, *scoring.windowing)


class _Training:
    def __init__(self, run: ResolvedRun, control: Control) -> None:
        self.run = run
        self.control = control
        self.stopwatch = control.stopwatch
        check_kinds(run)
        warnings = check_lengths(run)
        self.data = TrainingData(run.data)
        self.held_out = HeldOutSets(run.scoring.sets, run.scoring.windowing, run.scoring.most_sequences)
        self.first_cache = next(iter(self.data.caches.values()))
        self._check_caches()

        control.doing("compiling")
        with self.stopwatch.on("compiling"):
            self.trainer = trainer_that_fits(run.update, has_conversations=self.data.has_conversations)
            if not control.checkpoints:
                check_causality(self.trainer.model, run.timetable.steps)
        self.local_rows = self.trainer.model.local_rows(run.update.length.batch_size)
        if jax.process_index() == 0:
            fused = " and ".join(sorted(self.trainer.model.transformer.kernels.fused))
            print(f"layout: {describe_layout(self.trainer.estimate)}" + (f"; kernels: {fused}" if fused else ""))
            for warning in warnings:
                print(f"warning: {warning}")

        self.checkpoints = Checkpoints(
            run.folder, run.timetable.checkpoints, control.attempt, control.checkpoints, control.commit
        )
        if control.checkpoints or run.start.folder:
            control.doing("loading its weights")
        self.trainer.untrained = untrained_weights(run.start, self.trainer, self.first_cache)
        restored = self.checkpoints.restore(self.trainer.abstract_state)
        start = restored or starting_point(run.start, self.trainer, self.first_cache)
        self.first_step = start.step + 1
        self.state = start.state
        self.data.carry_on(start.step, start.drawn)

        metrics = without_outdated_scores(start.metrics, control.changed) if control.changed else start.metrics
        if control.changed and start.step == run.timetable.steps:
            metrics = self._scored_again(metrics)
        tallies, watch = Tallies(**start.tallies or {}), SpikeWatch.from_json(start.watch or {})
        if start.step == run.update.length.inherited.steps:  # A branch is judged by its own steps.
            tallies = Tallies(padding=tallies.padding)
            watch = watch.for_branch(has_same_data=bool(run.start.branch and run.start.branch.has_same_data))
        self.cadence = Cadence(run.timetable, control.steps_to_keep)
        self.log = MetricsLog(run.folder, run.tracking, metrics, writes=jax.process_index() == 0)
        self.health = Health(run, self.trainer.model, tallies, watch)
        self.monitor = Monitor(
            self.trainer, self.data, self.log, run.timetable.log_every, self.health, control.progress
        )
        self.profile: Profile | None = None
        checksums = partial(checksums_among, jax.devices())
        self.stored_adapter = StoredAdapter.of(run, checksums) if run.update.adapter else None

    def to_its_end(self) -> Outcome | Literal["stopped"]:
        """Train, wait until all is saved, and write the result."""
        try:
            with self.stopwatch.on("steps"):
                outcome = self.loop()
        except Diverged:
            outcome = "diverged"
        self.close()
        if outcome != "stopped" and jax.process_index() == 0:
            self.control.before_result()
            self.write_result(outcome)
        return outcome

    def loop(self) -> Outcome | Literal["stopped"]:
        cadence, vote = self.cadence, Vote(self.trainer.model.mesh)
        for steps, batches in prefetched(self._fetch, cadence.dispatches(self.first_step), self._waiting_for_data):
            self._set_tracing(cadence.traces(steps[0]))
            count_votes = vote.start(self._local_votes)
            if batches:
                self._dispatch(steps, batches)

            must_stop, save_is_overdue, keep_requests_are_old = count_votes()
            if keep_requests_are_old:
                cadence.read_keep_requests()
            evaluates = cadence.evaluates(steps[-1])
            saves = must_stop or save_is_overdue or cadence.saves(steps[-1])
            if evaluates or saves:
                self._catch_up(steps[-1], evaluates)
            if saves:
                self._save(steps[-1])
            if must_stop:
                return "stopped"
        if (
            self.run.timetable.is_replay
            and self.first_step > self.run.timetable.last_step
            and not self.checkpoints.kept
        ):
            self._save(self.run.timetable.last_step)
        return "success"

    def close(self) -> None:
        self._set_tracing(False)
        with self.stopwatch.on("checkpoints"):
            self.checkpoints.wait()
        self.log.close()

    def write_result(self, outcome: Outcome) -> None:
        model, last = self.run.update.model, without_layers(self.log.last)
        step = self.run.timetable.last_step if outcome == "success" else last["step"]
        result = RunResult(
            folder=self.run.folder,
            outcome=outcome,
            step=step,
            metrics={name: value for name, value in last.items() if name != "step"},
            size=self._size(step),
            seed=self.run.update.seed,
            held_out=_held_out_text(self.run.scoring),
            tokenizer_digest=self.first_cache.vocabulary.tokenizer_digest,
            checkpoint_names=self.checkpoints.kept,
            model_fields={each.name: getattr(model, each.name) for each in fields(ModelConfig)},
            has_own_block=model.has_own_block,
            begin=self.first_cache.vocabulary.begin,
            hardware=tuple(self.health.tallies.hardware),
            adapter=self.stored_adapter,
        )
        write_result(result)

    def _check_caches(self) -> None:
        model, caches = self.run.update.model, [*self.data.caches.values(), *self.held_out.caches.values()]
        check_caches(caches, model.vocab_size, self.first_cache.vocabulary.tokenizer_digest)
        if model.mask_documents:
            for cache in caches:
                check_separators(cache.path)

    def _size(self, step: int) -> TrainingSize:
        """Return the size of the whole run, less its padding. If it diverged at `step`, the padding is extrapolated."""
        rule = self.run.update
        size = rule.size
        places, _ = rule.length.spent_by(step, rule.model)
        return replace(size, tokens=size.tokens - self.health.tallies.padding * size.tokens // max(places, 1))

    def _fetch(self, steps: range) -> tuple[range, Batch | None]:
        if self.cadence.skips(steps[0]):
            return steps, None
        return steps, self.trainer.place_steps(self.data.batch(steps, self.local_rows), len(steps))

    @contextlib.contextmanager
    def _waiting_for_data(self) -> Iterator[None]:
        """Time is lost only once the devices have finished what they were given."""
        jax.block_until_ready(self.state)
        with self.stopwatch.on("waiting for data"):
            yield

    def _dispatch(self, steps: range, batches: Batch) -> None:
        measured = [*filter(self.cadence.measures, steps)]
        with jax.profiler.StepTraceAnnotation("train", step_num=steps[0]):
            self.state, metrics = self.trainer.dispatch(self.state, batches, steps, measured)
        self.checkpoints.check()
        self.monitor.add(steps, metrics, measured)

    def _local_votes(self) -> tuple[bool, bool, bool]:
        """Return this host's votes. They depend on its own signals and clock, so the hosts may disagree."""
        return self.control.should_stop(), self.cadence.save_is_overdue(), self.cadence.keep_requests_are_old()

    def _catch_up(self, step: int, evaluates: bool) -> None:
        """Wait for the devices, and record the latest step. Raises `Diverged` if the state must not be saved."""
        reading = self.monitor.catch_up(step)
        weights = jax.device_get(self.trainer.squared_norms(self.state.weights))
        if evaluates and np.isfinite(weights).all():
            with self.stopwatch.on("evaluation"):
                reading.row.update(self._evaluate(step))
        # A skipped step has a row only for its scores, or to end the run's metrics.
        has_row = len(reading.row) > 1 or step == self.run.timetable.steps
        self.monitor.record(reading, always_log=evaluates and has_row, weights_after=weights)
        self.monitor.restart_clock()

    def _evaluate(self, step: int) -> dict[str, float]:
        scoring, metrics = self.run.scoring, dict[str, float]()
        wanted = {
            "eval": scoring.of_weights and self.state.weights,
            "eval_ema": scoring.of_average and self.state.average,
        }
        for prefix, trained in wanted.items():
            if trained:
                metrics |= self.held_out.evaluate(model := self.trainer.model_with(trained, step), prefix)
                if self.run.update.objective:
                    metrics |= self.held_out.evaluate_objective(self.trainer, model, prefix)
        return metrics

    def _scored_again(self, metrics: bytes) -> bytes:
        """Give the last row of a finished run the scores that its present settings ask for."""
        self.control.doing("scoring its final weights again")
        *earlier, last = metrics.splitlines(keepends=True)
        row = {name: value for name, value in json.loads(last).items() if not name.startswith(("eval/", "eval_ema/"))}
        with self.stopwatch.on("evaluation"):
            return b"".join(earlier) + to_line(row | self._evaluate(row["step"]))

    def _save(self, step: int) -> None:
        cadence, tallies, watch = self.cadence, self.health.tallies, self.health.watch
        with self.stopwatch.on("checkpoints"):
            cadence.read_keep_requests()
            self.checkpoints.save(
                Saved(step, self.state, self.log.text, self.data.drawn(step), asdict(tallies), asdict(watch)),
                for_good=cadence.keeps_for_good(step),
                requested=cadence.requested,
                spikes=() if self.run.timetable.is_replay else self.health.steps_to_go_back_to,
            )
        cadence.saved_at = time.monotonic()
        self.monitor.restart_clock()

    def _set_tracing(self, wanted: bool) -> None:
        if wanted == bool(self.profile):
            return
        jax.block_until_ready(self.state)
        with self.stopwatch.on("profiling"):
            if self.profile:
                self.profile.save(f"{self.run.folder}/profile")
            self.profile = Profile() if wanted else None
