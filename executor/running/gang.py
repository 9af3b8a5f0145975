"""Run a gang: one process on each of a set of hosts, started and ended together."""

import dataclasses
import queue
import time
from collections.abc import Callable
from functools import partial

from executor.backends import Host
from executor.process.credentials import credentials_for
from executor.process.messages import (
    CHECKPOINT_GRACE_SECONDS,
    MOST_WAITING_EVENTS,
    Alive,
    CatchesStop,
    Command,
    Ended,
    Event,
    Kill,
    Progress,
    Stop,
    WorkerJob,
)
from executor.records.exit_notes import has_exit_note, remove_exit_notes
from infra.units import seconds_from_environment

_TICK_SECONDS = 0.2
_REAP_PATIENCE_SECONDS = 20
_SHORTEST_SILENCE_SECONDS = 10

Send = Callable[[Command], None]


def notice_seconds() -> float:
    """How long a machine lives on after it is told to shut down. Google Cloud's spot machines get 30 s."""
    return seconds_from_environment("STEPSTONE_NOTICE_SECONDS", 30)


class Gang:
    """The processes of one attempt. A single process is a gang of one.

    `handle` is called with each rank's events. `orders` is called at every tick, and returns `Stop`, `Kill` or None, or
    raises.
    """

    def __init__(
        self,
        hosts: list[Host],
        handle: Callable[[int, Event, Send], None],
        orders: Callable[[], Stop | Kill | None],
        *,
        stall_seconds: float = float("inf"),
    ) -> None:
        self._hosts, self._handle, self._orders, self._stall_seconds = hosts, handle, orders, stall_seconds
        self._events: queue.Queue[tuple[int, Event]] = queue.Queue(MOST_WAITING_EVENTS)
        self._running: dict[int, Send] = {}
        self._last_heard: dict[int, float] = {}
        self._last_progress: float | None = None
        self._stop_deadline: float | None = None
        self._catches_stop = False
        self._lost: dict[int, float] = {}  # The ranks that are out of reach and may be saving, each with a deadline.
        self._cause: Ended | None = None  # The first thing that went wrong.

    def run(self, job: WorkerJob) -> Ended:
        """Run the job on every host. Once no process is left, return `done`, `error`, `preempted` or `fenced`."""
        self._job = job
        try:
            coordinator = self._hosts[0].free_address() if len(self._hosts) > 1 else None
            job = dataclasses.replace(job, credentials=credentials_for(len(self._hosts)))
            for rank, host in enumerate(self._hosts):
                own = dataclasses.replace(job, rank=rank, hosts=len(self._hosts), coordinator=coordinator)
                self._running[rank] = host.start(own, partial(self._emit, rank))
            ended = self._watch(max(job.lease_seconds, _SHORTEST_SILENCE_SECONDS))
        except ConnectionError as error:
            ended = Ended("preempted", str(error))
        finally:
            self._reap()
            if self._cause and not job.is_task:
                remove_exit_notes(job.path)
        if ended.how == "error" and (lost := [rank for rank, host in enumerate(self._hosts) if host.is_lost()]):
            # When a host goes, the others often fail in a collective before anybody has reported it gone.
            return Ended("preempted", f"the host of rank {lost[0]} was lost")
        return ended

    def _emit(self, rank: int, event: Event) -> None:
        self._events.put((rank, event))

    def _watch(self, silence_seconds: float) -> Ended:
        result, last_tick = Ended("done"), 0.0
        while self._running or self._is_a_lost_rank_saving():
            rank, ended = self._handle_next_event()
            if ended and ended.how == "done":
                result = ended if rank == 0 else result
            elif ended and ended.how == "stopped":
                self._stop(self._with_rank(rank, ended.detail))
            elif ended and ended.how == "lost" and self._catches_stop and not self._job.is_task:
                self._lost[rank] = time.monotonic() + notice_seconds()
                self._stop(self._with_rank(rank, ended.detail))
            elif ended:
                is_preempted = ended.how == "lost" or (ended.how == "killed" and len(self._hosts) > 1)
                how = "preempted" if is_preempted else "error" if ended.how == "killed" else ended.how
                if self._cause and (how == "preempted" or (how == "error" and len(self._hosts) > 1)):
                    return self._cause
                return dataclasses.replace(ended, how=how, detail=self._with_rank(rank, ended.detail))
            now = time.monotonic()
            if (self._running or self._lost) and now - last_tick >= _TICK_SECONDS:
                if now - last_tick > silence_seconds / 2:  # The driver itself was paused, so restart the timers.
                    self._last_heard = dict.fromkeys(self._running, now)
                    self._last_progress = self._last_progress and now
                last_tick = now
                if reason := self._reason_to_kill(now, silence_seconds):
                    return self._cause or Ended("preempted", reason)
        return self._cause or result

    def _handle_next_event(self) -> tuple[int, Ended | None]:
        try:
            rank, event = self._events.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            return 0, None
        self._last_heard[rank] = time.monotonic()
        if isinstance(event, Ended):
            del self._running[rank]
            return rank, event
        if isinstance(event, Progress):
            self._last_progress = self._last_heard[rank]
        if isinstance(event, CatchesStop):
            self._catches_stop = True
        elif not isinstance(event, Alive):
            self._handle(rank, event, self._running[rank])
        return rank, None

    def _is_a_lost_rank_saving(self) -> bool:
        """A host that is shutting down loses Ray first. Its worker may commit until the notice has run out."""
        self._forget_ranks_that_left()
        return any(time.monotonic() < deadline for deadline in self._lost.values())

    def _forget_ranks_that_left(self) -> None:
        for rank in [rank for rank in self._lost if has_exit_note(self._job.path, self._job.attempt_number, rank)]:
            del self._lost[rank]

    def _reason_to_kill(self, now: float, silence_seconds: float) -> str | None:
        """Pass on any request to stop, and return a reason to kill every rank at once if there is one."""
        order = self._orders()
        if isinstance(order, Kill) or now > (self._stop_deadline or now):
            return "ended by the driver"
        if any(now > deadline for deadline in self._lost.values()):
            self._forget_ranks_that_left()
            if self._lost:  # The others would wait for ever on a rank that is dead.
                return "its host was lost"
        if isinstance(order, Stop):
            self._stop("asked to stop")
        elif any(host.is_draining() for host in self._hosts):
            self._stop("its node is being drained")
        if len(self._hosts) == 1:  # No other rank waits for a lone process, and it may be paused in a debugger.
            return None
        for rank in self._running:
            if now - self._last_heard[rank] > silence_seconds:
                return f"rank {rank} went silent for {silence_seconds:g} s"
        if now - (self._last_progress or now) > self._stall_seconds:
            return f"no progress for {self._stall_seconds:g} s"
        return None

    def _stop(self, detail: str) -> None:
        if self._cause is None:
            self._cause = Ended("preempted", detail)
            self._stop_deadline = time.monotonic() + CHECKPOINT_GRACE_SECONDS
            for send in self._running.values():
                send(Stop())

    def _reap(self) -> None:
        for send in self._running.values():
            send(Kill())
        deadline = time.monotonic() + _REAP_PATIENCE_SECONDS
        while self._running and time.monotonic() < deadline:
            self._handle_next_event()

    def _with_rank(self, rank: int, detail: str) -> str:
        return f"rank {rank}: {detail}" if len(self._hosts) > 1 else detail
