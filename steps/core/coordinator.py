"""Join the hosts of a gang through JAX's coordinator, which takes only those that hold the attempt's certificate."""

import atexit
import inspect
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax

from infra import tunnel

_NAME_IN_CERTIFICATE = "stepstone://gang/"


def join_coordinator(address: str, hosts: int, rank: int, certificate: bytes) -> None:
    """Rank 0 starts the coordinator at `address`. `certificate` is PEM, and ends with its private key."""
    folder = tempfile.mkdtemp(prefix="gang-", dir="/tmp")  # Only its owner can enter. A socket's path must be short.
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    Path(pem := f"{folder}/certificate.pem").write_bytes(certificate)
    settings: dict[str, Any] = {"cluster_detection_method": "deactivate"}
    if "mtls_cert_file" in inspect.signature(jax.distributed.initialize).parameters:
        settings |= dict.fromkeys(("mtls_cert_file", "mtls_key_file", "mtls_ca_file"), pem)
        settings |= {"mtls_peer_uri_prefix": _NAME_IN_CERTIFICATE, "verify_secure_credentials": True}
    else:  # This JAX speaks no TLS. So it gets a private socket on each host, and a tunnel joins those.
        socket_path = f"{folder}/socket"
        tunnel.start_end("serve" if rank == 0 else "connect", address, socket_path, pem)
        address = f"unix:{socket_path}"
    jax.config.update("jax_enable_preemption_service", False)  # That service would swallow SIGTERM.
    jax.distributed.initialize(address, hosts, rank, coordinator_bind_address=address, **settings)
