"""The subcommands that only read: ls, show and diff."""

import argparse
import difflib
import json
import shlex
import time
from collections.abc import Iterator
from typing import Any

from executor.exits import OK
from executor.flags import without_decisions
from executor.identity.observed import WORKING_FOLDER, shown_name
from executor.planning.changes import changes, without_detail
from executor.records.activity import read_activity
from executor.records.diffs import read_diff
from executor.records.layout import stored_fields
from executor.records.outputs import own_files
from executor.records.returned import read_value
from executor.records.state import StepSpec, is_as_read
from executor.records.status import all_endings, attempts_at, seconds_spent
from executor.upkeep.inventory import Inventory, Stored
from executor.upkeep.stored_drift import stored_drift
from infra import InputError
from infra.storage import read_each
from infra.table import columns
from infra.units import format_bytes, format_seconds
from steps.analysis.stored_config import PARENT_CONFIG
from steps.command.base import STEP_HELP, Command, Report, open_inventory, show_lines
from steps.formats.spikes_file import (
    SPIKES_FILE,
    branch_around,
    describe_spikes,
    spikes_to_show,
    summarise_spikes,
)
from steps.formats.time_spent import describe_seconds, read_seconds
from steps.training.model_source import is_stored_run

_PROVENANCE = ("who", "adopted", "python", "packages")


def ls(arguments: argparse.Namespace, report: Report) -> int:
    inventory = open_inventory(arguments)
    steps = {step.path: step for step in inventory.matching(arguments.pattern, by_new_names=True)}
    drift, names = stored_drift(inventory), inventory.recorded_names()
    report["steps"] = list(read_each(lambda path: _overview(steps[path], drift, names), steps).values())
    rows = [
        (
            _state_text(row),
            step.key,
            format_seconds(row["age_seconds"]),
            format_bytes(row["bytes"]),
            row["holder"] or "",
            "; ".join(_notes(step, row)),
        )
        for step, row in zip(steps.values(), report["steps"], strict=True)
    ]
    show_lines(arguments, columns([("STATE", "PATH", "AGE", "SIZE", "HOLDER", "NOTES"), *rows]))
    return OK


def show(arguments: argparse.Namespace, report: Report) -> int:
    inventory = open_inventory(arguments)
    step = inventory.find(arguments.step)
    state, spec = step.state, _spec(step)
    report |= _overview(step, stored_drift(inventory), inventory.recorded_names()) | {
        "digest": state.digest,
        "version": spec.version,
        "config": {kind: getattr(spec, kind) for kind in ("identity", "recorded", "runtime")},
        "code": spec.code,
        "reads": spec.reads or {},
        "used": spec.observed,
        "uncommitted_edits": sorted(spec.edits),
        "lineage": _lineage(inventory, step),
        "used_by": [other.key for other in inventory.steps if other.state.spec and step.key in other.state.spec.inputs],
        "checkpoint": state.checkpoint and state.checkpoint.step,
        "result": state.result,
        "attempts": [stored_fields(ending) for ending in all_endings(step.path, state)],
        "seconds": read_seconds(step.path) if is_stored_run(state.spec) else None,
        "accepted_drifts": len(state.accepted),
        "value": state.result and read_value(step.path, state.result),
        "repeat": _how_to_repeat(inventory.prefix, state.result.provenance) if state.result else None,
    }
    show_lines(arguments, _detail_lines(step, report))
    return OK


def diff(arguments: argparse.Namespace, report: Report) -> int:
    inventory = open_inventory(arguments)
    if arguments.other:
        one, other = inventory.find(arguments.step), inventory.find(arguments.other)
    elif len(runs := [step for step in inventory.matching(None) if step.state.name == arguments.step]) > 1:
        one, other = runs[-2:]
    else:
        raise InputError(f"{inventory.find(arguments.step).key} is the only run of its name; name a second step")
    found = without_detail(changes(_spec(one), _spec(other), identity=True))
    report |= {"old": one.path, "new": other.path, "changes": [{**vars(each), "message": str(each)} for each in found]}
    lines = [f"--- {one.key}", f"+++ {other.key}"]
    for change in found:
        lines.append(str(change))
        if change.kind == "code":
            edits = difflib.unified_diff((change.old or "").splitlines(), (change.new or "").splitlines(), lineterm="")
            lines += [f"    {line}" for line in list(edits)[2:]]
    show_lines(arguments, lines if found else [*lines, "They were made in the same way."])
    return OK


def _overview(step: Stored, drift: dict[str, list[str]], names: dict[str, str]) -> dict[str, Any]:
    state = step.state
    sizes = state.result.outputs if state.result else own_files(step.path)
    activity = read_activity(step.path, state) if step.status == "running" else None
    return {
        "name": names[step.key],
        "output_path": step.path,
        "state": step.label,
        "age_seconds": step.age_seconds,
        "bytes": sum(sizes.values()),
        "holder": f"{state.holder.who}, pid {state.holder.pid}" if state.holder and step.status == "running" else None,
        "pinned": state.pinned,
        "drift": drift.get(step.key, []),
        "progress": activity and {**vars(activity), "summary": str(activity)},
        "spikes": spikes_to_show(step.path) if SPIKES_FILE in sizes and is_stored_run(state.spec) else [],
    }


def _notes(step: Stored, overview: Report) -> Iterator[str]:
    if overview["progress"]:
        yield overview["progress"]["summary"]
    if overview["spikes"]:
        yield summarise_spikes(overview["spikes"])
    if overview["name"] != step.state.name:
        yield f"now named {overview['name']}"


def _state_text(overview: Report) -> str:
    return ", ".join([overview["state"], *["drifted"] * bool(overview["drift"]), *["pinned"] * overview["pinned"]])


def _spec(step: Stored) -> StepSpec:
    return step.state.spec or StepSpec(None, {}, {}, {}, {}, {})


def _lineage(inventory: Inventory, step: Stored) -> list[dict[str, Any]]:
    """List all steps upstream of `step`, nearest first, and whether each still has the result that was consumed."""
    by_key = {other.key: other for other in inventory.steps}
    found: dict[str, dict[str, Any]] = {}
    for user in (users := [step]):
        for key, result_id in _spec(user).inputs.items():
            if key not in found:
                now = by_key[key].state.result if key in by_key else None
                is_same = now and (
                    is_as_read(result_id, now.content_id) or result_id == by_key[key].state.checkpoints_id
                )
                since = "gone" if now is None else "unchanged" if is_same else "changed"
                found[key] = {"path": key, "input_of": user.key, "consumed": result_id, "since": since}
                users += [by_key[key]] if key in by_key else []
    return list(found.values())


def _detail_lines(step: Stored, report: Report) -> Iterator[str]:
    state = step.state
    facts = {"path": step.path, "state": _state_text(report), "size": format_bytes(report["bytes"])}
    facts |= {name: report[name] for name in ("holder", "version", "checkpoint", "accepted_drifts") if report[name]}
    facts |= {"time": describe_seconds(report["seconds"])} if any((report["seconds"] or {}).values()) else {}
    if result := state.result:
        facts |= {"result": result.id, "finished": time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(result.finished))}
        facts |= {"took": format_seconds(seconds_spent(state, attempts_at(step.path, state)))} if result.started else {}
        facts |= {"returned": json.dumps(report["value"], ensure_ascii=False)[:200]} if result.has_value else {}
        facts |= {name: _one_line(result.provenance[name]) for name in _PROVENANCE if name in result.provenance}
    yield from columns([(name.replace("_", " "), str(value)) for name, value in facts.items()])
    sections: dict[str, list[Any]] = {"drift": [(text,) for text in report["drift"]]}
    branch = branch_around(report["name"], report["spikes"], is_finished=bool(state.result))
    sections["spikes"] = [(text,) for text in describe_spikes(report["spikes"])]
    sections["to train on without those batches"] = [(branch,)] if branch else []
    for kind, values in report["config"].items():
        sections[f"{kind} values"] = sorted(item for item in values.items() if not item[0].startswith(PARENT_CONFIG))
    sections["lineage"] = [(each["path"], each["since"]) for each in report["lineage"]]
    sections["used by"] = [(key,) for key in report["used_by"]]
    sections["code"] = [(", ".join(report["code"]),)] if report["code"] else []
    sections["globals that it reads"] = sorted(report["reads"].items())
    sections["what it used as it ran"] = [
        (key.partition(" ")[0], shown_name(key), text.partition(" @")[0])
        for key, text in sorted(report["used"].items())
        if key != WORKING_FOLDER
    ]
    sections["uncommitted edits to Stepstone"] = [(name,) for name in report["uncommitted_edits"]]
    sections["attempts"] = [
        (str(ending.attempt_number), ending.cause, ending.detail) for ending in all_endings(step.path, state)
    ]
    for title, rows in sections.items():
        if rows:
            yield from ("", title, *(f"  {line}" for line in columns(rows)))
    if repeat := report["repeat"]:
        yield from ("", "to repeat it", *(f"  {line}" for line in _commands_to_repeat(repeat)))
        yield from ("", "uncommitted diff", *repeat["diff"].split("\n")) if repeat["diff"] else ()


def _how_to_repeat(prefix: str, provenance: dict[str, Any]) -> dict[str, Any] | None:
    if "command" not in provenance:
        return None
    arguments = without_decisions(provenance.get("python_command", provenance["command"]))
    return {
        "command": shlex.join(["python", *arguments]) if arguments else None,
        "folder": provenance.get("folder"),
        "commit": provenance.get("git_commit"),
        "is_dirty": provenance.get("git_dirty"),
        "diff": read_diff(prefix, digest) if (digest := provenance.get("git_diff")) else None,
        "other_edits": provenance.get("other_edits", []),
    }


def _commands_to_repeat(repeat: dict[str, Any]) -> Iterator[str]:
    yield f"git checkout {repeat['commit']}" if repeat["commit"] else "# Its code was in no git repository."
    if repeat["diff"]:
        yield "git apply SAVED_DIFF   # The diff below, which has had its secrets removed."
    if repeat["other_edits"]:
        yield f"# Edits to other files were not stored: {', '.join(repeat['other_edits'])}"
    elif repeat["is_dirty"] and not repeat["diff"]:
        yield "# It had uncommitted edits, which were not stored."
    if repeat["folder"] not in (None, "."):
        yield shlex.join(["cd", repeat["folder"]])
    yield repeat["command"] or "# It was run from a notebook or the REPL."


def _one_line(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {item}" for name, item in value.items())
    return str(value)


def _ls_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pattern", nargs="?", metavar="REGEX", help="only the steps whose path matches")


def _step_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("step", metavar="STEP", help=STEP_HELP)


def _diff_arguments(parser: argparse.ArgumentParser) -> None:
    _step_argument(parser)
    parser.add_argument("other", nargs="?", metavar="OTHER", help="without it, the two latest runs of the name STEP")


COMMANDS = [
    Command("ls", "list the steps, with their state, age, size, holder, progress and spikes", _ls_arguments, ls),
    Command("show", "a step's config and lineage, and how to repeat it", _step_argument, show),
    Command("diff", "how two steps were made differently", _diff_arguments, diff),
]
