"""Tell whether an earlier release may have got a run wrong, where that cannot enter the run's path."""

from steps.config.model.settings import own_measures
from steps.config.optimizer import is_stock
from steps.config.resolved_run import ResolvedRun, UpdateRule
from steps.formats.tokens.run_conversations import trains_on_conversations
from steps.training.own_code.own_fields import options_once_ignored


def check_earlier_output(run: ResolvedRun) -> str | None:
    model = run.update.model
    # A cache that is given by its path shows only now that it holds conversations, so the run kept its version.
    if (model.num_experts or not model.mask_documents) and trains_on_conversations(run.data.mixture):
        return "its padding counted, or its conversations saw each other"
    if ignored := options_once_ignored(model):
        return f"it was trained without its {' and '.join(ignored)}"
    if not is_stock(run.update.optimizer) and _depends_on_stacking(run.update):
        return "its optimizer took the weights of all layers for one"
    return own_measures(model).earlier_fault


def _depends_on_stacking(rule: UpdateRule) -> bool:
    import jax

    from steps.core.model.parts import Parts
    from steps.core.update.by_layer import depends_on_stacking

    try:
        with jax.default_device(jax.devices("cpu")[0]):
            return depends_on_stacking(lambda params: rule.optimizer.build(1.0, params), Parts(rule.model).params)
    except Exception:  # This is the user's code, which may count on the stacks.
        return True
