"""What a stored state says about its step. Plans, `ls` and reports all take it from here."""

import time

from executor.records.activity import vanished_attempt
from executor.records.lease import known_dead
from executor.records.state import Ending, State

_SILENT_LEASES = 2  # Heartbeats come four times in a lease. The rest allows for clocks that differ.


def is_running(state: State) -> bool:
    """Whether a holder seems to be alive. This compares clocks, so it only informs; `LeaseWatch` decides a takeover."""
    if state.holder is None or known_dead(state.holder):
        return False
    return time.time() - state.updated < _SILENT_LEASES * state.holder.lease_seconds


def all_endings(path: str, state: State) -> list[Ending]:
    """List the step's ended attempts, including that of a holder which has died."""
    return [*state.endings, *([vanished_attempt(path, state)] if state.holder and not is_running(state) else [])]


def attempts_at(path: str, state: State) -> list[Ending]:
    """List the ended attempts at the step's present output."""
    endings = all_endings(path, state)
    finishes = [number for number, ending in enumerate(endings, 1) if ending.cause == "done" and not ending.is_reopened]
    earlier = finishes[:-1] if state.result else finishes
    return endings[earlier[-1] :] if earlier else endings


def seconds_spent(state: State, attempts: list[Ending]) -> float:
    if state.result and state.result.started and attempts and attempts[-1].seconds is None:
        return state.result.finished - state.result.started
    return sum(attempt.seconds or 0 for attempt in attempts)
