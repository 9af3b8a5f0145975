"""The checks of `stepstone doctor` that each look at one host: the driver, or a worker."""

import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from typing import Literal

from executor.running.provenance import package_versions
from infra import InputError, ResourceConfig
from infra.folder_names import META
from infra.storage import probe, store_for
from infra.storage.schemes import is_in_bucket

_DEVICES_SECONDS = 45
_ACCESS_REMEDIES = {
    "gs": "give this machine's account roles/storage.objectAdmin on the bucket",
    "s3": "check the AWS_* variables, and that they allow listing, reading, writing and deleting",
}


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    remedy: str = ""


@dataclass(frozen=True)
class HostReport:
    name: str
    versions: dict[str, str]
    findings: list[Finding]


def examine_worker(prefix: str, marker: str | None, resources: ResourceConfig, variables: dict[str, str]) -> HostReport:
    """`marker` is a file that the driver has written, if it could."""
    os.environ.update(variables)
    storage = check_storage(prefix)
    if marker and storage.status == "ok" and store_for(marker).read(marker) is None:
        remedy = "use a bucket, or a disk that every node mounts"
        storage = Finding("storage", "failed", f"it does not see the driver's {prefix}", remedy)
    return HostReport(socket.gethostname(), versions_here(), [storage, check_devices(resources)])


def versions_here() -> dict[str, str]:
    """Stepstone's own code is sent to the workers, so its installed version there does not count."""
    packages = {name: version for name, version in package_versions().items() if name != "stepstone"}
    return {"python": sys.version.split()[0], **packages}


def check_storage(prefix: str) -> Finding:
    try:
        store_for(prefix).children(prefix)
        probe(f"{prefix}/{META}")
    except InputError as error:
        problem, _, remedy = str(error).rpartition("; ")
        return Finding("storage", "failed", problem, remedy)
    except OSError as error:
        if "there is no bucket" in str(error):
            return Finding("storage", "failed", str(error).partition("; ")[0], "correct its name, or make it")
        remedy = (
            _ACCESS_REMEDIES[prefix.partition("://")[0]] if is_in_bucket(prefix) else "check the folder's permissions"
        )
        return Finding("storage", "failed", str(error), remedy)
    return Finding("storage", "ok", f"{prefix} can be listed, read and written, and its conditional writes hold")


def check_devices(resources: ResourceConfig) -> Finding:
    """JAX runs in a process of its own, since it may hang, and would keep the devices.

    One host of a larger slice cannot start the TPU runtime alone, so there only the chips and the library are seen.
    """
    platform = "tpu" if resources.tpu else "cuda" if resources.gpu else "cpu"
    wanted = resources.chips // resources.hosts
    remedy = {"tpu": "install jax[tpu]", "cuda": "install the extra cuda and NVIDIA's driver", "cpu": "reinstall jax"}[
        platform
    ]
    program = "import jax; devices = jax.local_devices(); print(len(devices), devices[0].device_kind)"
    if resources.tpu_slice and resources.tpu_slice.hosts > 1:
        program = "import libtpu; from infra.machine import tpu_chips; print(len(tpu_chips()), 'TPU chips')"
    environment = os.environ | {"JAX_PLATFORMS": platform, "PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        done = subprocess.run(
            [sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=_DEVICES_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Finding("devices", "failed", f"JAX did not start in {_DEVICES_SECONDS} s", "end whatever is using them")
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        return Finding("devices", "failed", f"JAX cannot use {platform}: {cause}", f"{remedy} on that host")
    count, _, kind = done.stdout.strip().rpartition("\n")[2].partition(" ")
    if int(count) < wanted:
        return Finding("devices", "failed", f"it sees {count} × {kind}, not {wanted}", "check the machine's type")
    return Finding("devices", "ok", f"JAX sees {count} × {kind}")
