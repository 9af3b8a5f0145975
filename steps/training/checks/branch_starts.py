"""What a plan says of where a branch starts: that it cannot, what its replay costs, or where a new one could."""

from typing import Any

from infra.units import format_flops, format_hours, format_seconds
from steps.config.optimizer import OptimizerConfig
from steps.config.resolved_run import ResolvedRun
from steps.formats.run_result import RunResult, kept_checkpoints, read_result
from steps.planner import Estimate
from steps.training.replay import after_replay, last_known_step, needs_replay


def why_it_cannot_start(run: ResolvedRun) -> str | None:
    """Return an error message if a branch's parent has ended, and its state can be neither loaded nor replayed."""
    if not (branch := after_replay(run).start.branch):
        return None
    if needs_replay(run):
        return None
    parent = read_result(branch.run)
    if parent and parent.outcome == "diverged" and branch.step >= parent.step and run.parent:
        return f"its parent diverged at step {parent.step:,}, before the end of step {branch.step:,}; lower at="
    return parent.why_no_checkpoint_at(branch.step) if parent else None


def describe_replay(run: ResolvedRun, estimate: Estimate) -> dict[str, Any] | None:
    """A parent that is still to reach the step will keep it, if the branch waits for that parent."""
    if not (branch := run.start.branch) or not run.parent or not needs_replay(run):
        return None
    is_passed = read_result(branch.run) or max(kept_checkpoints(branch.run), default=0) > branch.step
    if (branch.waits and not is_passed) or (known := last_known_step(run)) == branch.step:
        return None
    rule, plan = run.parent.update, estimate.as_json()
    flops = rule.length.spent_by(branch.step, rule.model)[1] - rule.length.spent_by(known, rule.model)[1]
    own = run.update.length
    share = flops / own.flops_for(own.batch_tokens * max(own.own_steps, 1), run.update.model)
    seconds, hours = share * plan["run_seconds"], share * plan["device_hours"]
    summary = (
        f"its parent has no checkpoint there, so it first repeats the steps {known + 1:,} to {branch.step:,}: "
        f"{format_flops(flops)} FLOPs, {format_seconds(seconds)}, {format_hours(hours)} device-hours"
    )
    return {
        "steps": branch.step - known,
        "flops": flops,
        "run_seconds": seconds,
        "device_hours": hours,
        "summary": summary,
    }


def suggest_branch(earlier: RunResult, optimizer: OptimizerConfig, steps: int) -> str:
    def rates_agree(step: int) -> bool:
        return optimizer.learning_rate_at(step, steps) == optimizer.learning_rate_at(step, earlier.size.steps)

    if not (shared := [step for step in earlier.checkpoints if step < steps and rates_agree(step)]):
        return "the earlier run kept no checkpoint on this schedule; with optimizer.decay set, a run can be extended"
    caveat = "" if rates_agree(1) else " (its warm-up, a fraction of the run, stays as it was)"
    return (
        f"to save {shared[-1]:,} steps, keep the earlier run in the source and branch from it{caveat}: "
        f'branch_step(NEW_NAME, EARLIER_RUN, {{"steps": {steps}}}, at={shared[-1]})'
    )
