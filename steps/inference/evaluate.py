"""Evaluate a finished run, as a step of its own."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from executor import ExecutorStep, IdentityConfig, InputError, current_attempt, runtime_field, this_output_path
from infra import ResourceConfig
from infra.errors import require_format, require_int
from infra.fields import ADDED
from infra.storage import store_for
from infra.table import columns
from steps.config.mesh import MeshConfig
from steps.config.mixture import Mixture, check_tokens
from steps.config.precision import Precision
from steps.config.resolved_run import LayoutRequest
from steps.formats.run_result import require_result
from steps.formats.summary_file import write_summary
from steps.formats.tokens.run_conversations import check_lengths_of
from steps.shipped import shipped_step
from steps.training.chat_runs import caches_to_cut, scoring_version
from steps.training.checks.leaks import refusing_leaks_of
from steps.training.config import TrainConfig, resolve
from steps.training.frozen_model import with_stored_frozen_model
from steps.training.given_runs import after_searches, config_of
from steps.training.own_code.trained_model import RunModel
from steps.training.worker import join_gang

FORMAT = 1
_SEQUENCES_ON_A_DEVICE = 8


@dataclass(frozen=True)
class Scoring:
    """The settings for scoring text with a run's model. Each follows from the run, or does not change the scores."""

    model: RunModel
    mp: str
    overlap: int
    has_average: bool
    mesh: MeshConfig  # The run's own mesh, which is used where it fits the devices.
    resources: ResourceConfig
    compile_cache: Any

    @classmethod
    def of_run(cls, run: TrainConfig, resources: ResourceConfig | None, trust_code: bool) -> "Scoring":
        trainer, resources = run.trainer, resources or run.resources
        has_average = trainer.ema_beta is not None
        model = RunModel.of(run.model, trust_code)
        return cls(model, run.mp, run.overlap, has_average, trainer.mesh, resources, trainer.compile_cache)


@dataclass(frozen=True)
class EvaluateConfig(IdentityConfig):
    run: Any
    sets: Mapping[str, Any]
    max_sequences: int | None
    scoring: Scoring = runtime_field()
    output_path: str = runtime_field(default=this_output_path())
    may_cut: Sequence[Any] = runtime_field(default=(), metadata={ADDED: ()})
    # For a run with an objective, its config without its data.
    training: TrainConfig | None = runtime_field(default=None, metadata={ADDED: None})

    def check_config(self) -> None:
        if self.max_sequences is not None:
            require_int("max_sequences", self.max_sequences)
        for name, tokens in self.sets.items():
            check_tokens(name, tokens)

    def reads_checkpoints_of(self) -> list[str]:
        return [self.run]


@after_searches
def evaluate_step(
    name: str,
    run: ExecutorStep,
    sets: Mapping[str, Any],
    *,
    max_sequences: int | None = None,
    resources: ResourceConfig | None = None,
    trust_code: bool = False,
    may_cut: Sequence[Any] = (),
    **options: Any,
) -> ExecutorStep:
    """Make a step that scores a run's final weights on each whole set, or on up to `max_sequences` of each.

    A run with an objective also gets that objective's figures, on the sets of the kind that it reads.
    By default the step uses the same resources as the run. `trust_code` lets it run a block's code that somebody else's
    run stored. `may_cut` lists the caches of conversations, given by their paths, of which any share may be cut.
    """
    config = config_of(run, "evaluate_step")
    if not isinstance(sets, Mapping) or not sets:
        raise InputError(f"evaluate_step takes tokens by name, such as {{'test': test_tokens}}, not {sets!r}")
    scoring = Scoring.of_run(config, resources, trust_code)
    work = EvaluateConfig(run, dict(sets), max_sequences, scoring, may_cut=caches_to_cut(sets.values(), may_cut))
    if config.objective:
        work = replace(work, training=replace(config, data=Mixture(components={}), tracker=None, may_cut=()))
    options = {"env_vars": run.env_vars, "resources": scoring.resources} | options
    hooks = replace(refusing_leaks_of([run], work.sets), check_config=EvaluateConfig.check_config)
    version = scoring_version(config.model, sets.values())
    return shipped_step(name, _evaluate, work, options, version=version, hooks=hooks, uses_core=True)


def score_run(
    run: str, sets: Mapping[str, Any], max_sequences: int | None, scoring: Scoring
) -> tuple[dict[str, float], dict[str, tuple[int, float]]]:
    """Return the metrics of a run's final weights, and the tokens and bytes that were scored of each set."""
    current_attempt().doing("loading the model")
    join_gang(scoring.resources, compile_cache=scoring.compile_cache)
    from steps.config.run_length import Windowing
    from steps.core.inference.finished_model import model_for_scoring, with_stored_weights
    from steps.core.loop.held_out import HeldOutSets
    from steps.formats.tokens.token_reader import check_caches

    result = require_result(run)
    settings = scoring.model.load(run)
    held_out = HeldOutSets(sets, Windowing(settings.max_seq_len, scoring.overlap), max_sequences)
    check_caches(list(held_out.caches.values()), settings.vocab_size, result.tokenizer_digest)
    model = model_for_scoring(settings, Precision.parse(scoring.mp), scoring.mesh)
    current_attempt().doing("compiling and scoring")
    metrics = held_out.evaluate(with_stored_weights(model, run), "eval")
    if scoring.has_average:
        metrics |= held_out.evaluate(with_stored_weights(model, run, average=True), "eval_ema")
    return metrics, held_out.sizes


def _objective_figures(config: EvaluateConfig, training: TrainConfig) -> dict[str, float]:
    import jax

    from steps.core.inference.objective_scores import score_objective

    scoring, devices = config.scoring, jax.device_count()
    mesh = scoring.mesh if scoring.mesh.fits(devices) else MeshConfig(vocab_multiple=scoring.mesh.vocab_multiple)
    run = resolve(with_stored_frozen_model(replace(training, model=scoring.model.load(config.run))))
    length = replace(run.update.length, batch_size=_SEQUENCES_ON_A_DEVICE * devices, batch_ramp=None)
    rule = replace(run.update, length=length, layout=LayoutRequest(mesh))
    return score_objective(config.run, rule, run.start, config.sets, config.max_sequences)


def read_evaluation(folder: str) -> dict[str, float]:
    try:
        stored = json.loads(store_for(folder).read(f"{folder}/evaluation.json") or b"")
        require_format(folder, stored.pop("format"), FORMAT)
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise InputError(f"the scores in {folder} are missing or damaged; redo that step with --force") from None
    return stored


def _evaluate(config: EvaluateConfig) -> None:
    seq_len = require_result(config.run).held_out.seq_len
    for warning in check_lengths_of(config.sets.items(), seq_len, config.may_cut):
        print(f"warning: {warning}")
    metrics, _ = score_run(config.run, config.sets, config.max_sequences, config.scoring)
    if config.training:
        metrics |= _objective_figures(config, config.training)
    import jax

    if jax.process_index() == 0:
        text = json.dumps({"format": FORMAT, **metrics})
        store_for(config.output_path).write(f"{config.output_path}/evaluation.json", f"{text}\n".encode())
        write_summary(config.output_path, columns([(name, f"{value:.4f}") for name, value in metrics.items()]))
