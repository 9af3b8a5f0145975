"""Where a run takes over from another. No JAX here."""

from dataclasses import dataclass
from typing import Any

from infra import IdentityConfig, runtime_field
from steps.core import saved_run
from steps.core.optimizer import OptimizerConfig


@dataclass(frozen=True, kw_only=True)
class Branch(IdentityConfig):
    run: Any
    step: int
    weights_only: bool

    # These follow from the two configs, and `train_step` fills them in.
    parts: tuple[str, ...] = runtime_field(default=())  # Of the state, besides weights.
    tokens: int = runtime_field(default=0)  # That went into the steps which it inherits.
    flops: int = runtime_field(default=0)
    warnings: tuple[str, ...] = runtime_field(default=())

    def describe(self) -> dict[str, Any]:
        taken = "the weights" if self.weights_only else "all"
        return {"step": self.step, "summary": f"takes {taken} of step {self.step:,} from {self.run.rpartition('/')[2]}"}

    def folder(self) -> str | None:
        name = saved_run.checkpoints_in(saved_run.read(self.run) or {}).get(self.step)
        return name and f"{self.run}/checkpoints/{name}"

    def problem(self) -> str | None:
        """A parent that is yet to finish keeps the checkpoint if it has not passed it."""
        if (result := saved_run.read(self.run)) is None or self.step in (kept := saved_run.checkpoints_in(result)):
            return None
        lacking = f"{self.run.rpartition('/')[2]} has no checkpoint at step {self.step:,}"
        remedies = [f"branch at {' or '.join(map(str, list(kept)[-8:]))}"] if kept else []
        if result["outcome"] != "success" and self.step >= result["step"]:
            return f"{lacking}, since it {result['outcome']}; {remedies[0] if kept else 'use another run'}"
        return f"{lacking}; {', or '.join([*remedies, 'train it again with --force'])}"


def suggest_branch(earlier: dict[str, Any], optimizer: OptimizerConfig, steps: int) -> str:
    """For a run that differs from a finished one in `steps` alone."""

    def agree(step: int) -> bool:
        return optimizer.learning_rate_at(step, steps) == optimizer.learning_rate_at(step, earlier["training"]["steps"])

    if not (shared := [step for step in saved_run.checkpoints_in(earlier) if step < steps and agree(step)]):
        return "the earlier run kept no checkpoint on this schedule; with optimizer.decay set, a run can be extended"
    caveat = "" if agree(1) else " (its warm-up, a fraction of the run, stays as it was)"
    return (
        f"to save {shared[-1]:,} steps, keep the earlier run in the source and branch from it{caveat}: "
        f'branch_step(NEW_NAME, EARLIER_RUN, {{"steps": {steps}}}, at={shared[-1]})'
    )
