"""Start each step when its inputs are finished and there is room for it. Each step under way has a thread."""

import math
import queue
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from executor.backends import Host, Ticket
from executor.graph import Node
from executor.planning.entry import Entry
from executor.running.claim import Again, Busy, Claim, NextMove, Settled
from executor.running.driver import Driver
from executor.threads import in_background
from infra import InputError, ResourceConfig
from infra.errors import explained


class Scheduler:
    def __init__(self, driver: Driver, max_concurrent: int | None) -> None:
        self._driver, self._entries, self._outcomes = driver, driver.plan.entries, driver.outcomes
        self._slots = max_concurrent or math.inf
        self._claims: dict[Node, Claim] = {}  # The steps that are not yet settled.
        self._blockers: dict[Node, set[Node]] = {}
        self._dependents: dict[Node, list[Node]] = defaultdict(list)
        self._ready: dict[ResourceConfig, deque[Node]] = defaultdict(deque)
        self._working: set[Node] = set()  # The steps that count against `max_concurrent`.
        self._threads = 0
        self._moves: queue.SimpleQueue[tuple[Node, NextMove] | None] = queue.SimpleQueue()  # None: hardware is free.

    def run(self, extend: Callable[[], Iterable[Entry]]) -> None:
        """Run the steps. `extend` returns the steps that searches have added; a search itself takes up no slot."""
        self._admit(self._entries.values())
        while self._threads or (self._claims and not self._driver.stopping.is_set()):
            self._launch()
            try:
                news = self._moves.get(timeout=0.25)
            except queue.Empty:
                continue
            if news is None:
                continue
            node, move = news
            self._threads -= 1
            self._working.discard(node)
            self._apply_move(node, move)
            self._admit(extend())

    def _admit(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry.to_run or entry.awaits_inputs:
                self._claims[entry.node] = Claim(self._driver, entry)
                # A non-blocking input that is to be redone still has the files that must not be used.
                replaced = [other for other in entry.node.watches if self._entries[other].redo]
                self._enqueue(entry.node, [other for other in entry.node.needs + replaced if other in self._claims])

    def _enqueue(self, node: Node, blockers: list[Node]) -> None:
        self._blockers[node] = set(blockers)
        for other in blockers:
            self._dependents[other].append(node)
        if not blockers:
            self._make_ready(node)

    def _make_ready(self, node: Node) -> None:
        if self._claims[node].may_stay_cached:
            self._in_thread(node, self._claims[node].judge)
        else:
            self._ready[node.resources].append(node)

    def _launch(self) -> None:
        for resources, waiting in self._ready.items():
            while waiting and len(self._working) < self._slots and not self._driver.stopping.is_set():
                if (ticket := self._driver.backend.admit(resources)) is None:
                    if resources.chips:  # Only waits for accelerators are reported.
                        self._driver.reporter.waiting(waiting[0], f"{resources}, which other steps of this run hold")
                    break
                node = waiting.popleft()
                self._working.add(node)
                self._in_thread(node, partial(_with_ticket, self._claims[node], _WakingTicket(ticket, self._moves)))

    def _in_thread(self, node: Node, work: Callable[[], NextMove]) -> None:
        def run() -> None:
            move: NextMove = Settled()
            try:
                move = work()
            except BaseException as error:
                if not isinstance(error, OSError | InputError):
                    self._driver.reporter.output(node, traceback.format_exc())
                entry = self._entries[node]
                self._outcomes.give_up(entry, "failed", self._driver.plan.mask(explained(error)))
                self._driver.reporter.settled(entry, None)
            finally:
                self._moves.put((node, move))

        self._threads += 1
        in_background(run)

    def _apply_move(self, node: Node, move: NextMove) -> None:
        entry = self._entries[node]
        if isinstance(move, Busy):
            self._in_thread(node, self._claims[node].wait)
        elif isinstance(move, Again):
            self._retry(node, move.missing)
        elif entry.state in ("failed", "blocked") or entry.stale_source:
            self._block(node, node)
        elif entry.was_stopped:
            if not self._driver.stopping.is_set():
                self._block(node, node)
        elif not entry.to_run:
            del self._claims[node]
            for dependent in self._dependents.pop(node, []):
                self._blockers[dependent].discard(node)
                if not self._blockers[dependent] and dependent in self._claims:
                    self._make_ready(dependent)

    def _retry(self, node: Node, missing: list[Node]) -> None:
        """Queue a step again after its missing inputs, which somebody else forced or cleaned up after planning."""
        if failed := next(
            (
                other
                for other in missing
                if self._entries[other].state in ("failed", "blocked") or self._entries[other].was_stopped
            ),
            None,
        ):
            self._block(node, failed)
            return
        for other in missing:
            if other not in self._claims:
                entry = self._entries[other]
                self._outcomes.note_lost_output(entry)
                if refusal := self._driver.backend.refusal(other.resources):
                    reason = f"{entry.reason}, and it needs {other.resources}, but {refusal}"
                    self._outcomes.give_up(entry, "failed", reason)
                    self._block(node, other)
                    return
                self._claims[other] = Claim(self._driver, entry)
                self._enqueue(other, [])
        self._enqueue(node, missing)

    def _block(self, first: Node, cause: Node) -> None:
        pending, culprit = [first], self._entries[cause]
        failure = f"{cause.name} {'was stopped' if culprit.was_stopped else 'failed'}"
        reason = culprit.reason if culprit.state == "blocked" else failure
        while pending:
            if self._claims.pop(node := pending.pop(), None):
                entry = self._entries[node]
                if node is not cause and (source := culprit.stale_source):
                    self._outcomes.block(entry, source)
                elif node is not cause and entry.state != "unneeded":
                    self._outcomes.settle(entry, "blocked", reason)
                pending += self._dependents.pop(node, [])


class _WakingTicket:
    """A ticket that wakes the scheduler when it is released, so that the next step starts while this one commits."""

    def __init__(self, ticket: Ticket, moves: queue.SimpleQueue[Any]) -> None:
        self._ticket, self._moves, self._is_released = ticket, moves, False

    def hosts(self, waiting: Callable[[str], None], cancelled: Callable[[], bool]) -> list[Host] | None:
        return self._ticket.hosts(waiting, cancelled)

    def release(self) -> None:
        if not self._is_released:
            self._is_released = True
            self._ticket.release()
            self._moves.put(None)


def _with_ticket(claim: Claim, ticket: Ticket) -> NextMove:
    try:
        return claim.run(ticket)
    finally:
        ticket.release()
