"""Leases. A lease is the right to work on a step, and only one process holds it at a time."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable

from executor.records.activity import vanished_attempt
from executor.records.state import Holder, State, new_id, read_state, update_state
from executor.threads import in_background
from infra import InputError, machine
from infra.units import seconds_from_environment

_HEARTBEATS_PER_LEASE = 4
CONFIRMED_SHARE = 0.3  # No worker starts if more than this share of the lease has passed since its last renewal.


class LeaseLost(Exception):
    """This process no longer holds the step's lease, and can commit nothing more to the step."""


def lease_seconds() -> float:
    return seconds_from_environment("STEPSTONE_LEASE_SECONDS", 60)


def known_dead(holder: Holder) -> bool:
    return has_ended(holder.pid, holder.pid_space, holder.process_start)


def has_ended(pid: int, pid_space: str, start: str | None) -> bool:
    """Whether a process is known to be dead. That can be checked only for a process on this machine."""
    if not pid_space or pid_space != machine.pid_space():
        return False
    return machine.process_start(pid) not in (start, "")


class LeaseWatch:
    """Decides when another process's lease has expired, by timing its heartbeats on our clock, never the holder's."""

    def __init__(self) -> None:
        self._last_heartbeat: tuple[str, int] | None = None
        self._since = 0.0

    def is_free(self, holder: Holder | None) -> bool:
        if holder is None or known_dead(holder):
            return True
        if self._last_heartbeat != (holder.token, holder.beat):
            self._last_heartbeat, self._since = (holder.token, holder.beat), time.monotonic()
        return time.monotonic() - self._since > holder.lease_seconds

    def wait_for_renewal_or_expiry(self, path: str) -> None:
        """Watch a step's lease until it is renewed or has run out."""
        first = holder = (state := read_state(path)) and state.holder
        while holder and holder == first and not self.is_free(holder):
            time.sleep(min(1, holder.lease_seconds / _HEARTBEATS_PER_LEASE))
            holder = (state := read_state(path)) and state.holder


def fenced_update(path: str, token: str, change: Callable[[State], object]) -> State:
    """Edit the state in place, provided that `token` still holds its lease."""

    def checked(state: State | None) -> State:
        if state is None:
            raise LeaseLost("its state was deleted")
        if state.holder is None or state.holder.token != token:
            raise LeaseLost(f"{state.holder.who if state.holder else 'another process'} took it over")
        change(state)
        state.updated = time.time()
        return state

    state = update_state(path, checked)
    assert state is not None
    return state


class Lease:
    """A lease that this process holds. A background thread renews it with heartbeats until it is released."""

    def __init__(self, path: str, state: State, holder: Holder, renewed_after: float) -> None:
        self.path, self.state, self.token, self.seconds = path, state, holder.token, holder.lease_seconds
        self._lock = threading.Lock()
        self._released = threading.Event()
        self._lost: LeaseLost | None = None
        self._renewing_since: float | None = None
        self._renewed_after = renewed_after
        self._heartbeat_slots = threading.Semaphore(_HEARTBEATS_PER_LEASE - 1)
        in_background(self._renew)

    @classmethod
    def take(cls, path: str, watch: LeaseWatch, claim: Callable[[State | None], State | None]) -> "Lease | None":
        """Take the lease if it is free and `claim` returns a state, which is written in the same swap. Else None."""
        pid = os.getpid()
        holder = Holder(
            new_id(), machine.whoami(), pid, machine.pid_space(), _own_start(pid), lease_seconds(), time.time()
        )

        def change(current: State | None) -> State | None:
            former = current.holder if current else None
            if not watch.is_free(former):
                return None
            vanished = [vanished_attempt(path, current)] if current and former else []
            if (state := claim(current)) is None:
                return None
            state.endings += vanished
            state.holder, state.attempt_number, state.updated = holder, state.attempt_number + 1, time.time()
            return state

        began = time.monotonic()
        state = update_state(path, change)
        return None if state is None else cls(path, state, holder, began)

    def update(self, change: Callable[[State], object]) -> State:
        with self._lock:
            self.state = fenced_update(self.path, self.token, change)
            return self.state

    def release(self, change: Callable[[State], object] = lambda _: None) -> None:
        """Release the lease, and apply a last change to the state in the same write."""
        with self._lock:
            if self._released.is_set():
                return

            def leave(state: State) -> None:
                change(state)
                state.holder = None

            self.state = fenced_update(self.path, self.token, leave)
            self._released.set()

    def close(self) -> None:
        """Release the lease if possible. Otherwise stop renewing it, so that it expires."""
        with contextlib.suppress(LeaseLost, OSError):
            self.release()
        self._released.set()

    def check(self) -> None:
        if self._lost:
            raise self._lost
        since = self._renewing_since
        if since is not None and time.monotonic() - since > self.seconds:
            raise LeaseLost(f"the store took no renewal for {self.seconds:g} s")

    def confirm(self) -> None:
        """Call this before a worker starts. This process may have been suspended, and replaced in that time."""
        if (began := time.monotonic()) - self._renewed_after > CONFIRMED_SHARE * self.seconds:
            fenced_update(self.path, self.token, count_heartbeat)
            self._renewed_after = began

    def _renew(self) -> None:
        """Each heartbeat has a thread of its own, so that a request which gets no answer does not delay the next."""
        while not self._released.wait(self.seconds / _HEARTBEATS_PER_LEASE) and not self._lost:
            self._renewing_since = self._renewing_since or time.monotonic()
            if self._heartbeat_slots.acquire(blocking=False):
                in_background(self._send_heartbeat)

    def _send_heartbeat(self) -> None:
        try:
            began = time.monotonic()
            fenced_update(self.path, self.token, count_heartbeat)
            self._renewing_since, self._renewed_after = None, began
        except (LeaseLost, InputError) as error:
            with self._lock:  # Wait for a release that is under way, since that also ends the lease.
                if not self._released.is_set():
                    self._lost = LeaseLost(str(error))
        except OSError:
            pass
        finally:
            self._heartbeat_slots.release()


@functools.cache
def _own_start(pid: int) -> str | None:
    return machine.process_start(pid)


def count_heartbeat(state: State) -> None:
    assert state.holder is not None
    state.holder.beat += 1
