"""The training loop."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Literal

import jax

from infra.storage import store_for
from steps.config.mixture import label_of
from steps.config.model.settings import ModelConfig
from steps.config.run import TrainConfig
from steps.config.tracker_protocol import AttemptOutcome
from steps.core.batches.inputs import Batch
from steps.core.batches.reading import Cut, TrainingData, prefetched
from steps.core.loop.cadence import Cadence
from steps.core.loop.checkpoints import Checkpoints, Saved
from steps.core.loop.held_out import HeldOutSets
from steps.core.loop.metrics_log import MetricsLog, Row, to_json
from steps.core.loop.monitor import Diverged, Monitor
from steps.core.loop.starting_point import starting_point
from steps.core.loop.tallies import Tallies
from steps.core.mesh.hosts import Vote, wait_for_all_hosts
from steps.core.update.fitting import trainer_that_fits
from steps.formats.huggingface.model_settings import keep_initial_model
from steps.formats.outdated_scores import without_outdated_scores
from steps.formats.run_result import HeldOutText, Outcome, RunResult, TrainingSize, read_result, write_result
from steps.formats.tokens.cache_description import check_separators
from steps.formats.tokens.chat_template import INITIAL_MODEL, read_chat_format, write_chat_format
from steps.formats.tokens.run_conversations import check_lengths
from steps.formats.tokens.token_reader import check_caches
from steps.formats.tokens.tokenizer_files import TOKENIZER_FILES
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


def train(config: TrainConfig, control: Control) -> Outcome | Literal["stopped"]:
    """Train from the newest checkpoint, or from the start. A run that is stopped has saved a checkpoint."""
    if control.changed and (earlier := read_result(config.output_path)) and earlier.outcome == "diverged":
        return _update_diverged(config, earlier, control.changed)
    run = _Run(config, control)
    told: AttemptOutcome = "failed"
    try:
        outcome = run.to_its_end()
        told = "preempted" if outcome == "stopped" else outcome
    finally:
        run.log.end_tracking(told)
    wait_for_all_hosts()
    return outcome


def _update_diverged(config: TrainConfig, result: RunResult, changed: dict[str, int]) -> Outcome:
    """A run that has diverged has no weights to score again."""
    if jax.process_index() == 0:
        store, url = store_for(config.output_path), f"{config.output_path}/metrics.jsonl"
        store.write(url, without_outdated_scores(store.read(url) or b"", dict.fromkeys(changed, result.step)))
        metrics = {name: value for name, value in result.metrics.items() if not name.startswith("eval")}
        write_result(replace(result, held_out=_held_out_text(config), metrics=metrics))
    wait_for_all_hosts()
    return result.outcome


def _held_out_text(config: TrainConfig) -> HeldOutText:
    sets = {name: label_of(tokens) for name, tokens in config.data.validation.items()}
    return HeldOutText(sets, config.eval_sequences, config.model.max_seq_len, config.overlap)


class _Run:
    def __init__(self, config: TrainConfig, control: Control) -> None:
        self.config, self.control = config, control
        warnings = check_lengths(config)
        self.data = TrainingData(config.data, Cut.of(config), config.batch_size, config.seed, config.batch_ramp)
        self.held_out = HeldOutSets(config.data.validation, Cut.of(config), config.eval_sequences)
        self.first_cache, *_ = caches = [*self.data.caches.values(), *self.held_out.caches.values()]
        check_caches(caches, config.model.vocab_size, self.first_cache.vocabulary.tokenizer_digest)

        for cache in caches if config.model.mask_documents else ():
            check_separators(cache.path)
        control.doing("compiling")
        self.trainer = trainer_that_fits(config, has_conversations=self.data.has_conversations)
        self.local_rows = self.trainer.model.local_rows(config.batch_size)
        if jax.process_index() == 0:
            fused = " and ".join(sorted(self.trainer.model.transformer.kernels.fused))
            print(f"layout: {describe_layout(self.trainer.estimate)}" + (f"; kernels: {fused}" if fused else ""))
            for warning in warnings:
                print(f"warning: {warning}")

        self.checkpoints = Checkpoints(
            config.output_path, config.trainer.checkpoints, control.attempt, control.checkpoints, control.commit
        )
        if control.checkpoints or config.branch or config.initial_weights:
            control.doing("loading its weights")
        start = self.checkpoints.restore(self.trainer.abstract_state) or starting_point(self.trainer, self.first_cache)
        self.first_step, self.state = start.step + 1, start.state
        self.data.carry_on(start.step, start.drawn)

        metrics = without_outdated_scores(start.metrics, control.changed) if control.changed else start.metrics
        if control.changed and start.step == config.steps:
            metrics = self._scored_again(metrics)
        tallies = Tallies(**start.tallies or {})
        if start.step == config.inherited_steps:  # A branch is judged by its own steps.
            tallies = Tallies(padding=tallies.padding)
        self.cadence = Cadence(config, control.steps_to_keep)
        self.log = MetricsLog(config, metrics, writes=jax.process_index() == 0)
        self.monitor = Monitor(self.trainer, self.log, tallies, control.progress)
        self.is_tracing = False

    def to_its_end(self) -> Outcome | Literal["stopped"]:
        """Train, wait until all is saved, and write the result."""
        try:
            outcome = self.loop()
        except Diverged as reason:
            outcome = "diverged"
            if jax.process_index() == 0:
                print(reason)
        self.close()
        if outcome != "stopped" and jax.process_index() == 0:
            self.write_result(outcome)
        return outcome

    def loop(self) -> Outcome | Literal["stopped"]:
        cadence, vote = self.cadence, Vote(self.trainer.model.mesh)
        for steps, batches in prefetched(self._fetch, cadence.dispatches(self.first_step)):
            self._set_tracing(cadence.traces(steps[0]))
            count_votes = vote.start(self._local_votes)
            self.state, metrics = self.trainer.dispatch(self.state, batches, steps)
            self.checkpoints.check()
            self.monitor.add(steps, metrics)

            must_stop, save_is_overdue, keep_requests_are_old = count_votes()
            if keep_requests_are_old:
                cadence.read_keep_requests()
            evaluates = cadence.evaluates(steps[-1])
            saves = must_stop or save_is_overdue or cadence.saves(steps[-1])
            if evaluates or saves:
                self._catch_up(evaluates)
            if saves:
                self._save(steps[-1])
            if must_stop:
                return "stopped"
        return "success"

    def close(self) -> None:
        self._set_tracing(False)
        self.checkpoints.wait()
        self.log.close()

    def write_result(self, outcome: Outcome) -> None:
        config, metrics, tokenizer = self.config, self.log.last, self.first_cache.path
        for name in TOKENIZER_FILES:
            if data := store_for(tokenizer).read(f"{tokenizer}/{name}"):
                store_for(config.output_path).write(f"{config.output_path}/{name}", data)
        if source := f"{config.branch.run}/{INITIAL_MODEL}" if config.branch else config.initial_weights:
            keep_initial_model(source, config.output_path)
        folders = [cache.path for cache in self.data.caches.values()] + ([config.branch.run] if config.branch else [])
        if chat := next(filter(None, map(read_chat_format, folders)), None):
            write_chat_format(config.output_path, chat)
        size = self._size(metrics["step"])
        result = RunResult(
            folder=config.output_path,
            outcome=outcome,
            step=metrics.pop("step"),
            metrics=metrics,
            size=size,
            seed=config.seed,
            held_out=_held_out_text(config),
            tokenizer_digest=self.first_cache.vocabulary.tokenizer_digest,
            checkpoint_names=self.checkpoints.kept,
            model_fields={each.name: getattr(config.model.stock, each.name) for each in fields(ModelConfig)},
            has_own_block=config.model.has_own_block,
            begin=self.first_cache.vocabulary.begin,
        )
        write_result(result)

    def _size(self, step: int) -> TrainingSize:
        """Return the size of the whole run, less its padding. If it diverged at `step`, the padding is extrapolated."""
        size, (places, _) = TrainingSize(**self.config.figures), self.config.spent_by(step)
        return replace(size, tokens=size.tokens - self.monitor.tallies.padding * size.tokens // places)

    def _fetch(self, steps: range) -> tuple[range, Batch]:
        return steps, self.trainer.place_steps(self.data.batch(steps, self.local_rows), len(steps))

    def _local_votes(self) -> tuple[bool, bool, bool]:
        """Return this host's votes. They depend on its own signals and clock, so the hosts may disagree."""
        return self.control.should_stop(), self.cadence.save_is_overdue(), self.cadence.keep_requests_are_old()

    def _catch_up(self, evaluates: bool) -> None:
        """Wait for the devices, and record the latest step. Raises `Diverged` if the state must not be saved."""
        row = self.monitor.catch_up()
        if evaluates and math.isfinite(row["train/loss"]):
            row |= self._evaluate()
        weights_are_finite = bool(self.trainer.all_finite(self.state.weights))
        self.monitor.record(row, always_log=evaluates, weights_are_finite=weights_are_finite)
        self.monitor.restart_clock()

    def _evaluate(self) -> dict[str, float]:
        model, settings, metrics = self.trainer.model, self.config.eval, dict[str, float]()
        if settings.eval_current:
            metrics |= self.held_out.evaluate(model.with_weights(self.state.weights), "eval")
        if settings.eval_ema and self.state.average is not None:
            metrics |= self.held_out.evaluate(model.with_weights(self.state.average), "eval_ema")
        return metrics

    def _scored_again(self, metrics: bytes) -> bytes:
        """Give the last row of a finished run the scores that its present settings ask for."""
        self.control.doing("scoring its final weights again")
        *earlier, last = metrics.splitlines(keepends=True)
        row = {name: value for name, value in json.loads(last).items() if not name.startswith(("eval/", "eval_ema/"))}
        return b"".join(earlier) + json.dumps(to_json(row | self._evaluate())).encode() + b"\n"

    def _save(self, step: int) -> None:
        self.cadence.read_keep_requests()
        saved = Saved(step, self.state, self.log.text, self.data.drawn(step), asdict(self.monitor.tallies))
        self.checkpoints.save(saved, for_good=self.cadence.keeps_for_good(step), requested=self.cadence.requested)
        self.cadence.saved_at = time.monotonic()
        self.monitor.restart_clock()

    def _set_tracing(self, wanted: bool) -> None:
        if wanted == self.is_tracing:
            return
        jax.block_until_ready(self.state)
        self.is_tracing = wanted
        if wanted:
            jax.profiler.start_trace(f"{self.config.output_path}/profile")
        else:
            jax.profiler.stop_trace()
