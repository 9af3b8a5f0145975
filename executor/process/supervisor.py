"""Run one worker at a time, relay its output, and clean up all of its processes when it ends."""

import contextlib
import gc
import os
import re
import select
import signal
import time
import traceback
from collections.abc import Callable

from executor.process import family
from executor.process.channel import Channel
from executor.process.lease_guard import LeaseGuard
from executor.process.messages import (
    CHECKPOINT_GRACE_SECONDS,
    STOP_SIGNALS,
    Alive,
    Ended,
    Event,
    Gathered,
    Kill,
    Output,
    Stop,
    WorkerJob,
)
from executor.process.worker import work

_LONGEST_LINE = 2**16


def supervise(driver: Channel) -> None:
    """Run one job after another, until the launcher disconnects. This returns only in a forked worker."""
    family.adopt_orphans()
    while True:
        family.handle(signal.SIGCHLD, signal.SIG_DFL)
        family.handle_stops(signal.SIG_IGN)
        try:
            message = driver.receive()
        except (EOFError, OSError):
            os._exit(0)
        # Any other message is a command that arrived too late for the previous job.
        if isinstance(message, WorkerJob) and _fork_worker(message, driver):
            return


def _fork_worker(job: WorkerJob, driver: Channel) -> bool:
    """Fork a worker and run the job. When the job is over, return True in the worker and False in the supervisor."""
    output, worker_output = os.pipe()
    upward, downward = os.pipe(), os.pipe()
    channel, worker_channel = Channel(upward[0], downward[1]), Channel(downward[0], upward[1])
    shared = os.pipe()  # The worker's forks write to this too, so it is not its channel.
    uses, worker_uses = Channel(reading=shared[0]), Channel(writing=shared[1])
    oom_kills = family.oom_kills()
    gc.freeze()  # Otherwise the worker's garbage collector would touch, and so copy, every page that it inherits.
    # A stop signal may arrive at once, so block it until each process is ready for it.
    family.block_stops()
    if (pid := os.fork()) == 0:
        family.lead_group()
        driver.close()
        channel.close()
        uses.close()
        os.close(output)
        if not job.is_debugged:
            os.dup2(worker_output, 1)
            os.dup2(worker_output, 2)
            os.dup2(nothing := os.open(os.devnull, os.O_RDONLY), 0)
            os.close(nothing)
        os.close(worker_output)
        work(job, worker_channel, worker_uses)
        return True
    try:
        os.close(worker_output)
        worker_channel.close()
        worker_uses.close()
        _Supervisor(job, pid, driver, channel, uses, output, oom_kills).run()
    except BaseException:
        traceback.print_exc()
        os._exit(0)
    channel.close()
    uses.close()
    os.close(output)
    return False


class _Supervisor:
    def __init__(
        self,
        job: WorkerJob,
        pid: int,
        driver: Channel,
        channel: Channel,
        uses: Channel,
        output: int,
        oom_kills: int,
    ) -> None:
        self.job, self.pid, self.driver, self.channel, self.output = job, pid, driver, channel, output
        self.uses, self.oom_kills = uses, oom_kills
        self.guard: LeaseGuard | None = None
        self.pending = b""
        self.reported: Ended | None = None  # The ending that the worker reported.
        self.forced_ending: Ended | None = None  # The ending to report if the supervisor killed the worker.
        self.asked_to_stop = False
        self.cut_off_at: float | None = None  # When the connection to the driver broke.

    def run(self) -> None:
        with contextlib.suppress(OSError):
            os.setpgid(self.pid, self.pid)
        wakeup_read, wakeup_write = os.pipe()
        os.set_blocking(wakeup_write, False)
        signal.set_wakeup_fd(wakeup_write, warn_on_full_buffer=False)
        try:
            self._relay_until_exit(wakeup_read)
        finally:
            family.handle_stops(signal.SIG_IGN)
            if self.guard:
                self.guard.end()
            status = family.end(self.pid)
        signal.set_wakeup_fd(-1)
        os.close(wakeup_read)
        os.close(wakeup_write)
        os.set_blocking(self.output, False)
        while self._relay_output():
            pass
        for source in (self.uses, self.channel):
            while source.has_news() and self._relay_message(source):
                pass
        if self.pending:
            self._send(Output(self.pending.decode(errors="replace")))
        self._send(self.forced_ending or self._ending_for_status(status))

    def _relay_until_exit(self, wakeup_read: int) -> None:
        family.handle(signal.SIGCHLD, lambda *_: None)
        family.handle_stops(lambda *_: self._stop())
        family.unblock_stops()
        readers: dict[int, Callable[[], object]] = {
            self.driver.reading: self._handle_command,
            self.uses.reading: lambda: self._relay_message(self.uses),
            self.channel.reading: lambda: self._relay_message(self.channel),
            self.output: self._relay_output,
            wakeup_read: lambda: os.read(wakeup_read, 512),
        }
        waiting = select.poll()
        for descriptor in readers:
            waiting.register(descriptor, select.POLLIN)
        began = last_heartbeat = time.monotonic()
        while not self.forced_ending and not family.has_exited(self.pid):
            if self.cut_off_at and time.monotonic() - self.cut_off_at > CHECKPOINT_GRACE_SECONDS:
                return
            if not self.guard and (self.cut_off_at or time.monotonic() - began > self.job.unwatched_seconds):
                self.guard = LeaseGuard(self.job, self.pid, began, self._note_lost_lease)
            if self.guard:
                self.guard.is_cut_off = self.cut_off_at is not None
            patience_seconds = 0.5 if self.guard else min(0.5, self.job.unwatched_seconds)
            for descriptor, _ in waiting.poll(1000 * patience_seconds):
                if not readers[descriptor]():
                    waiting.unregister(descriptor)
            if time.monotonic() - last_heartbeat > 1 and not family.is_suspended(self.pid):
                last_heartbeat = time.monotonic()
                self._send(Alive())

    def _handle_command(self) -> bool:
        try:
            command = self.driver.receive()
        except (EOFError, OSError):
            if self.job.is_remote and not self.job.is_task:
                # The host may be shutting down, or the driver may have been killed. The worker can still commit.
                self.cut_off_at = time.monotonic()
                self._stop()
                return False
            command = Kill()
        if isinstance(command, Stop):
            self._stop()
        elif isinstance(command, Gathered):
            with contextlib.suppress(OSError):
                self.channel.send(command)
        else:
            self.forced_ending = Ended("preempted", "ended by the driver")
        return True

    def _stop(self) -> None:
        self.asked_to_stop = True
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGTERM)

    def _relay_message(self, source: Channel) -> bool:
        try:
            message = source.receive()
        except (EOFError, OSError):
            return False
        if isinstance(message, Ended):
            self.reported = message
        else:
            self._send(message)
        return True

    def _relay_output(self) -> bool:
        try:
            data = os.read(self.output, _LONGEST_LINE)
        except BlockingIOError:
            return False
        if not data:
            return False
        *lines, self.pending = re.split(rb"\r*\n", self.pending + data)
        if len(self.pending) > _LONGEST_LINE:
            lines, self.pending = [*lines, self.pending], b""
        for line in lines:  # If carriage returns redrew a line, keep only its last version.
            self._send(Output(line.rpartition(b"\r")[2].decode(errors="replace")))
        return True

    def _send(self, event: Event) -> None:
        with contextlib.suppress(OSError):
            self.driver.send(event)

    def _note_lost_lease(self, detail: str) -> None:
        self.forced_ending = Ended("fenced", detail)

    def _ending_for_status(self, status: int) -> Ended:
        if self.reported and self.reported.how != "done":
            return self.reported
        if status == 0 and self.reported:
            # A function that returns after SIGTERM may well have returned early, so its output is not trusted.
            return Ended("stopped", "SIGTERM") if self.asked_to_stop else self.reported
        if -status in STOP_SIGNALS or self.asked_to_stop:
            return Ended("preempted", "SIGTERM")
        if status == -signal.SIGKILL and family.oom_kills() > self.oom_kills:
            return Ended("error", "killed for lack of memory; use less, or ask for more with ResourceConfig(ram=...)")
        if status < 0:
            return Ended(
                "killed" if status == -signal.SIGKILL else "error", f"killed by {signal.Signals(-status).name}"
            )
        return Ended("error", f"its process exited with status {status} before the function returned")
