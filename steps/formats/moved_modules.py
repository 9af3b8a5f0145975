"""Find Stepstone's own classes and functions under the names by which an earlier release stored them in a block."""

_IN_BLOCKS = "block context feed_forward latent_attention positions primitives routing self_attention unit_scaling"
_MOVED = {
    **{f"steps.core.model.{name}": f"steps.core.blocks.{name}" for name in _IN_BLOCKS.split()},
    "steps.core.model.inputs": "steps.core.batches.inputs",
    "steps.core.kernels.expert_math": "steps.core.kernels.experts.expert_math",
    "steps.core.kernels.experts": "steps.core.kernels.experts.dispatch",
    "steps.config.architecture": "steps.config.model.architecture",
    "steps.config.model": "steps.config.model.settings",
    "steps.config.positions": "steps.config.model.positions",
    "steps.config.run": "steps",
}
_MOVED_ALONE = {("steps.core.model.context", "Routing"): "steps.core.blocks.channels.reports"}


def present_module(stored: str, name: str = "") -> str:
    return _MOVED_ALONE.get((stored, name)) or _MOVED.get(stored, stored)
