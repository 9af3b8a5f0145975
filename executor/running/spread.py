"""Serve a step's call of `spread`.

Tasks run in lanes: threads that each run one task at a time on one host. The first lane uses the step's own host, which
is idle while the step waits, so the work always advances. More lanes are added as the backend has room.
"""

import dataclasses
import threading
from collections import deque
from collections.abc import Callable

from executor.backends import Backend, Host, Ticket
from executor.process.messages import Debugging, Event, Gathered, Kill, Output, Progress, Spread, Used, WorkerJob
from executor.running.gang import Gang, Send
from infra import InputError, ResourceConfig


class TaskPool:
    def __init__(
        self,
        request: Spread,
        job: WorkerJob,
        backend: Backend,
        resources: ResourceConfig,
        show: Callable[[Output | Progress | Used | Debugging], None],
        max_preemptions: int,
        confirm_lease: Callable[[], None],
    ) -> None:
        self._request, self._job, self._backend, self._resources, self._show = request, job, backend, resources, show
        self._preemptions_left, self._confirm_lease = max_preemptions, confirm_lease
        self._queue = deque(range(len(request.calls)))
        self._values: dict[int, bytes] = {}
        self._error: Exception | None = None
        self._lanes: list[threading.Thread] = []
        self._lanes_with_host: set[threading.Thread] = set()
        self._finished = threading.Event()

    def start(self, own_host: Host, reply: Send) -> None:
        self._manager = threading.Thread(target=self._manage, args=(own_host, reply), daemon=True)
        self._manager.start()

    def cancel(self) -> None:
        """Cancel the tasks, and wait until none is running."""
        self._fail(RuntimeError("its step ended"))
        self._manager.join()

    def _manage(self, own_host: Host, reply: Send) -> None:
        own_lane: threading.Thread | None = None
        while len(self._values) < len(self._request.calls) and not self._finished.is_set():
            if self._queue and not (own_lane and own_lane.is_alive()):
                own_lane = self._add_lane(self._work_on, own_host)
            self._lanes = [lane for lane in self._lanes if lane.is_alive()]
            active = len(self._lanes_with_host)
            # Asking for no more than twice what we have lets an autoscaler follow, without flooding it.
            room = min(self._request.max_parallel, 2 * active + 2, active + len(self._queue)) - len(self._lanes)
            if room > 0 and (ticket := self._backend.admit(self._resources)):
                self._add_lane(self._work_elsewhere, ticket)
            else:
                self._finished.wait(0.05)
        self._finished.set()
        for lane in self._lanes:
            lane.join()
        reply(Gathered([value for _, value in sorted(self._values.items())], self._error))

    def _add_lane(self, work: Callable[..., None], place: Host | Ticket) -> threading.Thread:
        def guarded() -> None:
            try:
                work(place)
            except InputError as error:
                self._fail(error)
            except Exception as error:
                self._fail(RuntimeError(f"cannot run tasks: {error}"))

        self._lanes.append(threading.Thread(target=guarded, daemon=True))
        self._lanes[-1].start()
        return self._lanes[-1]

    def _work_elsewhere(self, ticket: Ticket) -> None:
        try:
            if hosts := ticket.hosts(lambda _: None, lambda: self._finished.is_set() or not self._queue):
                self._work_on(hosts[0])
        finally:
            ticket.release()

    def _work_on(self, host: Host) -> None:
        self._lanes_with_host.add(threading.current_thread())
        try:
            while not self._finished.is_set() and self._run_next(host):
                self._show(Progress(len(self._values), len(self._request.calls), "tasks"))
        finally:
            self._lanes_with_host.discard(threading.current_thread())

    def _run_next(self, host: Host) -> bool:
        try:
            index = self._queue.popleft()
        except IndexError:
            return False

        def handle(rank: int, event: Event, send: Send) -> None:
            if isinstance(event, Output):
                self._show(Output(f"[task {index}] {event.line}"))
            elif isinstance(event, Used | Debugging):
                self._show(event)

        self._confirm_lease()
        job = dataclasses.replace(self._job, call=self._request.calls[index], is_task=True)
        ended = Gang([host], handle, lambda: Kill() if self._finished.is_set() else None).run(job)
        if ended.how == "done":
            self._values[index] = ended.value
            return True
        self._preemptions_left -= 1
        if ended.how == "preempted" and self._preemptions_left >= 0:
            self._queue.appendleft(index)
            self._finished.wait(1)
        else:
            self._fail(
                InputError(ended.detail) if ended.bad_input else RuntimeError(f"task {index} failed: {ended.detail}")
            )
        return False

    def _fail(self, error: Exception) -> None:
        if not self._finished.is_set():
            self._error = error
            self._finished.set()
