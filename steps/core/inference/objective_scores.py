"""Give a finished run its objective's figures on further held-out sets."""

from collections.abc import Mapping

from steps.config.mixture import Tokens
from steps.config.resolved_run import Start, UpdateRule
from steps.core.loop.checkpoints import load
from steps.core.loop.held_out import HeldOutSets
from steps.core.loop.starting_point import untrained_weights
from steps.core.update.trainer import Trainer
from steps.formats.run_result import require_result


def score_objective(
    folder: str, rule: UpdateRule, start: Start, sets: Mapping[str, Tokens], most_sequences: int | None
) -> dict[str, float]:
    held_out, result = HeldOutSets(sets, rule.length.windowing, most_sequences), require_result(folder)
    trainer, figures = Trainer(rule, has_conversations=True), dict[str, float]()
    trainer.untrained = untrained_weights(start, trainer, next(iter(held_out.caches.values())))
    for prefix, part in (("eval", "weights"), ("eval_ema", "average")):
        if wanted := getattr(trainer.abstract_state, part):
            model = trainer.model_with(load(result.final_checkpoint, {part: wanted})[part], result.step)
            figures |= held_out.evaluate_objective(trainer, model, prefix)
    return figures
