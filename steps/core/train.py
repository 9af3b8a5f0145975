"""The training loop."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import jax

from steps.core import saved_run
from steps.core.checkpoint import Checkpoints, Saved
from steps.core.config import TrainConfig
from steps.core.data import Batch, Cut, TrainingData, check_caches, prefetched
from steps.core.evaluate import Evaluator
from steps.core.hosts import Ballot, as_first_host_has
from steps.core.layout import describe_layout
from steps.core.metrics import MetricsLog, Row, each_step, training_row
from steps.core.start import starting_point
from steps.core.trainer import StepMetrics, Trainer, TrainState

_MOST_SKIPPED_STEPS = 50
_HOLDS_SECONDS = 60  # Between looks for branches that were declared while this run trains.


@dataclass(frozen=True)
class Control:
    """How whoever runs the loop keeps track of it."""

    epoch: int = 1
    checkpoints: list[str] = field(default_factory=list)  # What was last committed.
    commit: Callable[[int, list[str]], None] = lambda step, checkpoints: None
    should_stop: Callable[[], bool] = lambda: False
    progress: Callable[[int, Row], None] = lambda step, row: None
    held: Callable[[], set[int]] = set  # The steps that other runs start from.


def train(config: TrainConfig, control: Control) -> str:
    """Returns the outcome: "success", "diverged", or "stopped" at a checkpoint."""
    run = _Run(config, control)
    outcome = run.loop()
    run.finish(outcome)
    return outcome


class _Run:
    def __init__(self, config: TrainConfig, control: Control) -> None:
        self.config, self.control = config, control
        self.trainer = trainer = Trainer(config)
        if jax.process_index() == 0:
            print(f"layout: {describe_layout(trainer.estimate)}")
        self.data = TrainingData(config.data, Cut.of(config), config.batch_size, config.seed)
        self.rows, self.evaluate = trainer.local_rows(config.batch_size), Evaluator(trainer)
        self.caches = [*self.data.caches.values(), *self.evaluate.caches.values()]
        check_caches(self.caches, config.model.vocab_size, self.caches[0].tokenizer_digest)
        self.checkpoints = Checkpoints(
            config.output_path, config.trainer.checkpoints, control.epoch, control.checkpoints, control.commit
        )
        start = self.checkpoints.restore(trainer.abstract_state) or starting_point(trainer, self.caches[0])
        self.start = start.step
        self.state: TrainState = start.state
        self.data.carry_on(start.step, start.drawn)
        self.log = MetricsLog(config, start.metrics, writes=jax.process_index() == 0)
        self.decay_start = config.optimizer.decay_start(config.steps)
        self._read_holds()
        self.saved_at = self.read_at = time.monotonic()
        self.skipped, self.tracing = 0, False

    def loop(self) -> str:
        ballot = Ballot(self.trainer.mesh)
        unread: tuple[range, StepMetrics] | None = None
        for steps, batches in prefetched(self._fetch, self._dispatches()):
            self._profile(steps[0])
            verdicts = ballot.cast(lambda: (self.control.should_stop(), self._save_is_overdue(), self._holds_are_old()))
            self.state, metrics = self.trainer.dispatch(self.state, batches, steps)
            # A dispatch's metrics are read while the next one runs, so the device never waits for the host.
            if unread and not all(map(self._record, self._read(*unread))):
                return "diverged"
            stop, overdue, look_again = verdicts()
            if look_again:
                self._read_holds()
            evaluate, save = self._evaluates(steps[-1]), stop or overdue or self._saves(steps[-1])
            unread = None if evaluate or save else (steps, metrics)
            if not unread and not self._pause(steps, metrics, evaluate=evaluate, save=save):
                return "diverged"
            if stop:
                return "stopped"
        return "success"

    def finish(self, outcome: str) -> None:
        self._profile(None)
        self.checkpoints.wait()
        self.log.close()
        if outcome != "stopped" and jax.process_index() == 0:
            saved_run.write(self.config, outcome, self.log.last, self.checkpoints.kept, self.caches[0].path)

    def _dispatches(self) -> Iterator[range]:
        """Each ends where the host has something to do with the state."""
        settings, first = self.config.trainer, self.start + 1
        before_trace, traced = (
            (settings.profile_steps[0] - 1, settings.profile_steps[1]) if settings.profile_steps else (0, 0)
        )
        for step in range(first, self.config.steps + 1):
            full = step - first + 1 == settings.steps_per_dispatch
            if full or self._evaluates(step) or self._saves(step) or step in (before_trace, traced):
                yield range(first, step + 1)
                first = step + 1

    def _fetch(self, steps: range) -> tuple[range, Batch]:
        return steps, self.trainer.place_steps(self.data.batch(steps, self.rows), len(steps))

    def _evaluates(self, step: int) -> bool:
        return step == self.config.steps or _is_multiple(step, self.config.eval.steps_per_eval)

    def _saves(self, step: int) -> bool:
        regular = _is_multiple(step, self.config.trainer.checkpoints.every_steps)
        return regular or step == self.config.steps or step in self.held or self._keeps(step)

    def _keeps(self, step: int) -> bool:
        return step == self.decay_start or _is_multiple(step, self.config.trainer.checkpoints.keep_every)

    def _pause(self, steps: range, metrics: StepMetrics, *, evaluate: bool, save: bool) -> bool:
        """Catch up with the device, to work on the state as it stands. Returns whether that is sound."""
        *before, row = self._read(steps, metrics)
        if not all(map(self._record, before)):
            return False
        if evaluate and math.isfinite(row["train/loss"]):
            row |= self.evaluate(self.state)
        if not self._record(row, always=evaluate, sound=bool(self.trainer.all_finite(self.state.weights))):
            return False
        if save:
            self._read_holds()
            saved = Saved(steps[-1], self.state, self.log.text, self.data.drawn(steps[-1]))
            self.checkpoints.save(saved, for_good=self._keeps(saved.step), held=self.held)
            self.saved_at = time.monotonic()
        self.read_at = time.monotonic()
        return True

    def _read(self, steps: range, metrics: StepMetrics) -> list[Row]:
        config, found, before = self.config, each_step(metrics, steps), self.read_at
        self.read_at = time.monotonic()
        rate = len(steps) * config.batch_tokens / (self.read_at - before)
        flops = 3 * config.model.flops_per_token * rate
        speed = {"throughput/tokens_per_second": rate, "throughput/flops_per_second": flops}
        if peak := self.trainer.peak_flops_per_second:
            speed["throughput/mfu"] = flops / peak
        return [
            training_row(step, config.optimizer.learning_rate_at(step, config.steps), each) | speed
            for step, each in zip(steps, found, strict=True)
        ]

    def _record(self, row: Row, *, always: bool = False, sound: bool = True) -> bool:
        """Log a row if it is due or shows divergence. Under loss scaling an overflow is a skipped step, for a while."""
        self.checkpoints.check()
        self.skipped = 0 if math.isfinite(row["grad/norm"]) else self.skipped + 1
        sound &= all(math.isfinite(value) for name, value in row.items() if name.endswith("/loss"))
        sound &= self.skipped <= (_MOST_SKIPPED_STEPS if "optim/loss_scale" in row else 0)
        if always or not sound or _is_multiple(row["step"], self.config.trainer.log_every):
            self.log.add(row)
        self.control.progress(row["step"], row)
        return sound

    def _read_holds(self) -> None:
        self.held, self.held_at = as_first_host_has(self.control.held()), time.monotonic()

    def _holds_are_old(self) -> bool:
        return time.monotonic() - self.held_at > _HOLDS_SECONDS

    def _save_is_overdue(self) -> bool:
        interval = self.config.trainer.checkpoints.every_seconds
        return interval is not None and time.monotonic() - self.saved_at > interval

    def _profile(self, step: int | None) -> None:
        """Start or end the trace before `step`; None is the end of the run."""
        first, last = self.config.trainer.profile_steps or (0, -1)
        wanted = step is not None and first <= step <= last
        if wanted != self.tracing:
            jax.block_until_ready(self.state)
            self.tracing = wanted
            if wanted:
                jax.profiler.start_trace(f"{self.config.output_path}/profile")
            else:
                jax.profiler.stop_trace()


def _is_multiple(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
