"""The subcommands for a step that may be running: logs and stop."""

import argparse
import sys
import time

from executor.exits import OK
from executor.flags import choose_prefix
from executor.process.messages import CHECKPOINT_GRACE_SECONDS
from executor.records.activity import request_stop, seconds_between_checks
from executor.records.logs import LogReader
from executor.records.runs import is_queued
from executor.records.state import State, read_state
from executor.records.status import is_running
from executor.upkeep.inventory import Stored
from infra import InputError
from infra.table import printable
from steps.command.base import STEP_HELP, Command, Report, open_inventory, show_lines

_PATIENCE_SECONDS = CHECKPOINT_GRACE_SECONDS + 60


def logs(arguments: argparse.Namespace, report: Report) -> int:
    if arguments.follow:
        _wait_while_queued(arguments)
    step = open_inventory(arguments).find(arguments.step, prefers_running=True)
    reader, texts = LogReader(step.path), dict[int, str]()
    while True:
        goes_on = arguments.follow and _running_state(step.path)  # If not, the log below is already whole.
        for attempt_number, text in reader.read_news():
            heading = [] if attempt_number in texts else [f"--- attempt {attempt_number}"]
            show_lines(arguments, [*heading, *text.splitlines()])
            sys.stdout.flush()
            texts[attempt_number] = texts.get(attempt_number, "") + text
        if not goes_on:
            break
        time.sleep(seconds_between_checks(step.path) / 2)
    report |= {"output_path": step.path, "logs": [{"epoch": number, "text": text} for number, text in texts.items()]}
    if not texts:
        show_lines(arguments, [f"{step.key} printed nothing."])
    return OK


def stop(arguments: argparse.Namespace, report: Report) -> int:
    step = open_inventory(arguments).find(arguments.step, exactly=True, prefers_running=True)
    if not (step.is_leased and (holder := step.state.holder)):
        raise InputError(f"{step.key} is not running, but {step.label}; `stepstone ls` shows which steps are")
    request_stop(step.path, holder)
    show_lines(arguments, [f"Waiting for {step.key} to stop. It saves a checkpoint first, if it can."])
    sys.stdout.flush()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (state := _running_state(step.path)) and state.holder and state.holder.token == holder.token:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{holder.who}, pid {holder.pid}, has not stopped it; end that process instead")
        time.sleep(seconds_between_checks(step.path) / 4)
    now = Stored(step.key, step.path, read_state(step.path) or step.state)
    if now.is_leased and now.state.holder and now.state.holder.token == holder.token:
        raise TimeoutError(f"{holder.who}, pid {holder.pid}, is not answering; it will stop the step if it comes back")
    saved = now.state.checkpoint and now.state.checkpoint.step
    report |= {"output_path": step.path, "state": now.label, "checkpoint": saved}
    if now.status != "unfinished":
        show_lines(arguments, [f"Its state is now: {now.label}."])
    elif saved is None:
        show_lines(arguments, ["It has stopped, with no checkpoint. Running its experiment again starts it anew."])
    else:
        show_lines(
            arguments, [f"It has stopped at step {saved:,}. Running its experiment again carries on from there."]
        )
    return OK


def _wait_while_queued(arguments: argparse.Namespace) -> None:
    prefix, wanted = choose_prefix(arguments.prefix), arguments.step.rstrip("/")
    if is_queued(prefix, wanted):
        print(printable(f"Waiting for {wanted} to start."), file=sys.stderr, flush=True)
        while is_queued(prefix, wanted):
            time.sleep(seconds_between_checks(prefix) / 2)


def _running_state(path: str) -> State | None:
    return state if (state := read_state(path)) and is_running(state) else None


def _step_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("step", metavar="STEP", help=STEP_HELP)


def _logs_arguments(parser: argparse.ArgumentParser) -> None:
    _step_argument(parser)
    parser.add_argument(
        "-f", "--follow", action="store_true", help="wait if the step is queued, and print until it stops"
    )


COMMANDS = [
    Command("logs", "what a step's attempts printed", _logs_arguments, logs),
    Command("stop", "have one running step save a checkpoint and stop; the others go on", _step_argument, stop),
]
