"""What a plan says of where a branch starts: that it cannot, what its replay costs, or where a new one could."""

from dataclasses import replace
from typing import Any

from infra.units import format_flops, format_hours, format_seconds
from steps.config.mixture import folder_of
from steps.config.optimizer import OptimizerConfig
from steps.config.resolved_run import ResolvedRun
from steps.formats.run_result import RunResult, kept_checkpoints, latest_of, read_result
from steps.planner import Estimate
from steps.training.checks.read_inputs import accepted_edits, changed_inputs
from steps.training.replay import REPLAY, after_replay, last_known_step, needs_replay


def why_it_cannot_start(run: ResolvedRun) -> str | None:
    """Return an error message if a branch's parent has ended, and its state can be neither loaded nor replayed."""
    if needs_replay(run):
        return _why_replay_differs(run)
    if not (branch := after_replay(run).start.branch):
        return None
    parent = read_result(branch.run)
    if parent and parent.outcome == "diverged" and branch.step >= parent.step and run.parent:
        return f"its parent diverged at step {parent.step:,}, before the end of step {branch.step:,}; lower at="
    return parent.why_no_checkpoint_at(branch.step) if parent else None


def _why_replay_differs(run: ResolvedRun) -> str | None:
    branch, parent = run.start.branch, run.parent
    assert branch and parent
    kept = kept_checkpoints(branch.run)
    if branch.step in kept:
        return None
    lacking = f"its parent has no checkpoint at step {branch.step:,}, and a replay needs"
    otherwise = f", or use at={latest_of(kept)}" if kept else ""
    if edits := accepted_edits(branch.run):
        return f"{lacking} the code that it was trained with; undo the change to {', '.join(edits)}{otherwise}"
    needed = _inputs_of(replace(parent, folder=branch.run), from_start=last_known_step(run) not in kept)
    for folder, is_gone in changed_inputs(branch.run, needed):
        if not is_gone:
            return f"{lacking} {folder}, which has since been made anew with other content; restore that{otherwise}"
        if folder not in _inputs_of(run, from_start=False):  # Its own inputs are made again before it starts.
            return f"{lacking} {folder}, which is gone; make that again with --run-only{otherwise}"
    return None


def _inputs_of(run: ResolvedRun, *, from_start: bool) -> list[str]:
    tokens = [*(each.tokens for each in run.data.mixture.components.values()), *run.scoring.sets.values()]
    start = after_replay(run).start
    models = [
        start.frozen,
        from_start and start.folder,
        (run.update.adapter or run.update.frozen) and start.origin.weights,
    ]
    return [*map(folder_of, tokens), *(each for each in models if isinstance(each, str))]


def describe_replay(run: ResolvedRun, estimate: Estimate | None) -> dict[str, Any] | None:
    """A parent that is still to reach the step will keep it, if the branch waits for that parent."""
    if not (branch := run.start.branch) or not run.parent or not needs_replay(run):
        return None
    is_passed = read_result(branch.run) or max(kept_checkpoints(branch.run), default=0) > branch.step
    if branch.waits and not is_passed:
        return None
    rule = run.parent.update
    known = max([last_known_step(run), *kept_checkpoints(f"{run.folder}/{REPLAY}")])
    flops = rule.length.spent_by(branch.step, rule.model)[1] - rule.length.spent_by(known, rule.model)[1]
    if not flops:
        return None
    summary = f"its parent has no checkpoint there, so it first repeats the steps {known + 1:,} to {branch.step:,}"
    found = {"steps": branch.step - known, "flops": flops, "summary": f"{summary}: {format_flops(flops)} FLOPs"}
    if estimate is None:
        return found
    own, plan = run.update.length, estimate.as_json()
    share = flops / own.flops_for(own.batch_tokens * max(own.own_steps, 1), run.update.model)
    seconds, hours = share * plan["run_seconds"], share * plan["device_hours"]
    summary = f"{found['summary']}, {format_seconds(seconds)}, {format_hours(hours)} device-hours"
    return found | {"run_seconds": seconds, "device_hours": hours, "summary": summary}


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
