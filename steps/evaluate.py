"""Evaluate a finished run, as a step of its own."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from executor import ExecutorStep, IdentityConfig, InputError, runtime_field, this_output_path
from executor.display.table import columns
from executor.records.layout import SUMMARY_FILE
from infra import ResourceConfig
from infra.storage import store_for
from steps.core.config import EvalConfig, TrainConfig
from steps.core.mixture import Mixture, check_tokens
from steps.runs import after_searches, config_of
from steps.train import join_gang
from steps.versions import shipped_step

FORMAT = 1


@dataclass(frozen=True)
class EvaluateConfig(IdentityConfig):
    run: Any
    sets: Mapping[str, Any]
    max_sequences: int | None
    trained_as: TrainConfig = runtime_field()  # The run's own path vouches for this.
    output_path: str = runtime_field(default=this_output_path())

    def check_config(self) -> None:
        self.trained_as.eval.check_config()
        for name, tokens in self.sets.items():
            check_tokens(name, tokens)


@after_searches
def evaluate_step(
    name: str,
    run: ExecutorStep,
    sets: Mapping[str, Any],
    *,
    max_sequences: int | None = None,
    resources: ResourceConfig | None = None,
    **options: Any,
) -> ExecutorStep:
    """Score the final weights on all of each set, or on `max_sequences` of it, by default on the run's hardware."""
    config = config_of(run, "evaluate_step")
    if not isinstance(sets, Mapping) or not sets:
        raise InputError(f"evaluate_step takes tokens by name, such as {{'test': test_tokens}}, not {sets!r}")
    trained_as = replace(
        config,
        data=Mixture(components={}),
        initial_weights=None,
        branch=None,
        eval=EvalConfig(eval_batch_size=1, max_eval_batches=max_sequences),
        resources=resources or config.resources,
    )
    work = EvaluateConfig(run, dict(sets), max_sequences, trained_as)
    options = {"env_vars": run.env_vars, "resources": trained_as.resources} | options
    return shipped_step(name, _evaluate, work, 1, **options)


def _evaluate(config: EvaluateConfig) -> None:
    join_gang(config.trained_as.resources, compile_cache=config.trained_as.trainer.compile_cache)
    import jax

    from steps.core import checkpoint, saved_run
    from steps.core.data import check_caches
    from steps.core.evaluate import Evaluator
    from steps.core.trainer import Trainer

    result = saved_run.read_finished(config.run)
    trainer = Trainer(replace(config.trained_as, data=Mixture(components={}, validation=config.sets)))
    evaluator = Evaluator(trainer)
    check_caches(list(evaluator.caches.values()), trainer.config.model.vocab_size, result["tokenizer_digest"])
    wanted = trainer.abstract_state._replace(optimizer=None, loss_scale=None)
    metrics = evaluator(checkpoint.load(f"{config.run}/{result['checkpoint']}", wanted))
    if jax.process_index() == 0:
        summary = "\n".join(columns([(name, f"{value:.4f}") for name, value in metrics.items()]))
        for name, text in ((SUMMARY_FILE, summary), ("evaluation.json", json.dumps({"format": FORMAT, **metrics}))):
            store_for(config.output_path).write(f"{config.output_path}/{name}", f"{text}\n".encode())
