"""Repeat a parent's steps, for a branch that starts where the parent has kept no checkpoint.

A replay is a run of its own in the branch's folder. Once it has finished, it stands for the parent. A parent that has
not finished is always replayed, if only for no step, since it may yet prune its checkpoint.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from infra import InputError
from steps.config.resolved_run import ResolvedRun
from steps.formats.metrics_file import Row
from steps.formats.run_encoding import keep_encoding
from steps.formats.run_result import Outcome, kept_checkpoints, read_result

if TYPE_CHECKING:
    from steps.core.loop.main_loop import Control

REPLAY = "replay"  # The folder. A commit names the replay's checkpoints as `replay/NAME`.


def train_after_replay(
    run: ResolvedRun, control: "Control", in_replay: Callable[[int, Row], None]
) -> Outcome | Literal["stopped"]:
    """`in_replay` takes the place of `control.progress` during a replay."""
    from steps.core.loop.main_loop import train
    from steps.core.mesh.hosts import as_first_host_has

    own = [name for name in control.checkpoints if not name.startswith(f"{REPLAY}/")]
    if run.parent and not own:
        # A parent that is still training may look different to each host.
        known = as_first_host_has({last_known_step(run)} if needs_replay(run) else set())
        if known and _replay(_replay_from(known.pop(), run), replace(control, progress=in_replay)) == "stopped":
            return "stopped"
    return train(after_replay(run), replace(control, checkpoints=own))


def needs_replay(run: ResolvedRun) -> bool:
    """Whether the run is a branch that has yet to finish a replay."""
    if not (branch := run.start.branch) or not run.parent or not after_replay(run).parent:
        return False
    parent = read_result(branch.run)
    return not parent or (branch.step not in parent.checkpoints and branch.step < parent.step)


def last_known_step(run: ResolvedRun) -> int:
    """Return the last step, up to the branch's, after which the parent's state is at hand."""
    assert run.start.branch and run.parent
    earlier = [step for step in kept_checkpoints(run.start.branch.run) if step <= run.start.branch.step]
    return max(earlier, default=run.parent.update.length.inherited.steps)


def _replay(replay: ResolvedRun, control: "Control") -> Literal["success", "stopped"]:
    from steps.core.loop.main_loop import train

    print(f"replaying its parent up to step {replay.timetable.last_step:,}")
    own = replace(
        control,
        checkpoints=[name.removeprefix(f"{REPLAY}/") for name in control.checkpoints],
        commit=lambda step, names: control.commit(step, [f"{REPLAY}/{name}" for name in names]),
        steps_to_keep=set,
        changed={},
        before_result=lambda: keep_encoding(replay),
    )
    if (outcome := train(replay, own)) == "diverged":
        raise InputError(f"the replay of its parent diverged before step {replay.timetable.last_step:,}; lower at=")
    return outcome


def _replay_from(known: int, run: ResolvedRun) -> ResolvedRun:
    """Return the parent as a run that goes from the step `known` to the branch's, on the branch's hardware."""
    branch, parent = run.start.branch, run.parent
    assert branch and parent
    parent, checkpoint = after_replay(replace(parent, folder=branch.run)), kept_checkpoints(branch.run).get(known)
    if not checkpoint and known != parent.update.length.inherited.steps:
        raise InputError(f"its parent has just pruned the checkpoint at step {known:,}; stop that run, and try again")
    checkpoints = replace(run.timetable.checkpoints, keep_last=1, keep_every=None)
    timetable = replace(
        parent.timetable,
        last_step=branch.step,
        is_replay=True,
        decay_start=0,
        checkpoints=checkpoints,
        profile_steps=None,
    )
    return replace(
        parent,
        folder=f"{run.folder}/{REPLAY}",
        update=parent.update if parent.resources == run.resources else replace(parent.update, layout=run.update.layout),
        start=replace(parent.start, checkpoint=checkpoint),
        timetable=timetable,
    )


def after_replay(run: ResolvedRun) -> ResolvedRun:
    """Return the run with its replay in place of its parent, if it has finished one."""
    folder = f"{run.folder}/{REPLAY}"
    if not run.start.branch or not (result := read_result(folder)) or result.outcome != "success":
        return run
    return replace(run, start=replace(run.start, branch=replace(run.start.branch, run=folder)), parent=None)
