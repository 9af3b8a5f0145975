"""Inspect this machine's hardware and processes. Nothing here starts JAX."""

import functools
import getpass
import glob
import os

_GOOGLE_PCI_VENDOR = "0x1ae0"
_TPU_PCI_DEVICES = {"0x005e": "v4", "0x0062": "v5p", "0x0063": "v5e", "0x006f": "v6e"}


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_name() -> str:
    """Return the processor's model. ARM processors give only the number of their part."""
    lines = (line.partition(":") for line in _read("/proc/cpuinfo").splitlines())
    facts = {name.strip(): value.strip() for name, _, value in lines}
    return facts.get("model name") or f"{os.uname().machine} {facts.get('CPU part', '')}".strip()


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def gpus() -> dict[str, str]:
    """Return the name of each NVIDIA GPU that this process may use, keyed by its id for `CUDA_VISIBLE_DEVICES`."""
    import subprocess

    query = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return {}
    rows = [line.split(", ", 2) for line in listing.splitlines() if line]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return {uuid: name for _, uuid, name in rows}
    wanted = [entry.strip() for entry in visible.split(",") if entry.strip()]
    return {entry: name for entry in wanted for index, uuid, name in rows if entry == index or uuid.startswith(entry)}


def tpu_chips() -> list[str]:
    """List the generation of each TPU chip on this host."""
    devices = glob.glob("/sys/bus/pci/devices/*")
    ids = [_read(f"{device}/device") for device in devices if _read(f"{device}/vendor") == _GOOGLE_PCI_VENDOR]
    return [_TPU_PCI_DEVICES[device_id] for device_id in ids if device_id in _TPU_PCI_DEVICES]


@functools.cache
def whoami() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid {os.getuid()}"
    return f"{user}@{os.uname().nodename}"


@functools.cache
def pid_space() -> str:
    """Return an id for this process's pid namespace, or "" if it is unknown.

    Two processes get the same id only if each can use the other's pid to check whether it is alive.
    """
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            boot = file.read().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}/{os.uname().nodename}"
    except OSError:
        return ""


def process_start(pid: int) -> str | None:
    """Return a process's start time in ticks since boot, or None if it is dead. This detects a reused pid."""
    fields = _read(f"/proc/{pid}/stat").rpartition(")")[2].split()
    if fields:
        return None if fields[0] in "ZX" else fields[19]
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return None
    except PermissionError:
        pass
    return ""  # The process is alive, but hidden from this user.


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""
