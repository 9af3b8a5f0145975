"""Join the hosts of a gang through JAX's coordinator, which takes only those that hold the attempt's certificate."""

import atexit
import hashlib
import inspect
import os
import shutil
from pathlib import Path
from typing import Any

import jax

from infra import InputError, tunnel

_NAME_IN_CERTIFICATE = "stepstone://gang/"


def join_coordinator(address: str, hosts: int, rank: int, certificate: bytes) -> None:
    """Rank 0 starts the coordinator at `address`. `certificate` is PEM, and ends with its private key."""
    folder = _private_folder(certificate)
    Path(pem := f"{folder}/{rank}.pem").write_bytes(certificate)
    settings: dict[str, Any] = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    if "mtls_cert_file" in inspect.signature(jax.distributed.initialize).parameters:
        settings |= dict.fromkeys(("mtls_cert_file", "mtls_key_file", "mtls_ca_file"), pem)
        settings |= {"mtls_peer_uri_prefix": _NAME_IN_CERTIFICATE, "verify_secure_credentials": True}
    else:  # This JAX speaks no TLS. So it gets a private socket on each host, and a tunnel joins those.
        socket_path = f"{folder}/{rank}.socket"
        tunnel.start_end("serve" if rank == 0 else "connect", address, socket_path, pem)
        os.remove(pem)  # The tunnel has read it, and a worker that is killed cleans nothing up.
        address = f"unix:{socket_path}"
        settings["coordinator_bind_address"] = f"unix:{folder}/0.socket"
    jax.config.update("jax_enable_preemption_service", False)  # That service would swallow SIGTERM.
    jax.distributed.initialize(address, hosts, rank, **settings)


def _private_folder(certificate: bytes) -> str:
    """Make the attempt's folder on this host. It is not under `TMPDIR`, since the path of a socket must be short."""
    folder = f"/tmp/stepstone-gang-{hashlib.sha256(certificate).hexdigest()[:16]}"
    os.makedirs(folder, 0o700, exist_ok=True)
    if os.lstat(folder).st_uid != os.getuid():
        raise InputError(f"{folder} must be this user's own, and somebody else has made it; run the step again")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
