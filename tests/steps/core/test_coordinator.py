"""JAX's coordinator takes only the ranks of its own attempt, and the compile cache only this user's programs."""

import contextlib
import socket
import ssl
import sys

import pytest

from executor.process.credentials import new_certificate
from tests.support.project import free_port, wait_until

RANK = """
import pathlib, sys
import jax
from jax.experimental import multihost_utils
from infra import ResourceConfig
from steps.core.mesh.hosts import start_jax
address, rank = sys.argv[1], int(sys.argv[2])
start_jax(ResourceConfig(), coordinator=address, hosts=2, rank=rank, certificate=pathlib.Path("ours.pem").read_bytes())
print(multihost_utils.process_allgather(jax.numpy.int32(rank + 5)).tolist(), file=sys.stderr)
"""
# How a client begins HTTP/2. A gRPC server that takes the connection answers with its settings.
GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"


def is_served(port, *, uses_tls=True, certificate=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    if certificate:
        context.load_cert_chain(certificate)
    with (
        contextlib.suppress(OSError),
        socket.create_connection(("127.0.0.1", port), timeout=20) as plain,
        context.wrap_socket(plain) if uses_tls else plain as connection,
    ):
        connection.sendall(GREETING)
        return connection.recv(9)[3:4] == b"\4"
    return False


@pytest.mark.slow
def test_only_the_holders_of_the_attempts_certificate_reach_the_coordinator(project):
    (ours := project.folder / "ours.pem").write_bytes(new_certificate())
    (another := project.folder / "another.pem").write_bytes(new_certificate())
    command = [sys.executable, "-c", RANK, f"127.0.0.1:{(port := free_port())}"]
    second = project.launch([*command, 1])  # It must wait for a coordinator that starts later.
    first = project.launch([*command, 0])
    for rank in (first, second):
        assert "[5, 6]" in rank.finish().text
    project.launch([*command, 0])
    wait_until(lambda: is_served(port, certificate=ours))
    assert not is_served(port, certificate=another)
    assert not is_served(port)
    assert not is_served(port, uses_tls=False)


COMPILING = """
import os, pathlib, sys
import jax
from jax import monitoring
from infra import ResourceConfig
from steps.core.mesh.hosts import start_jax
start_jax(ResourceConfig(), compile_cache="compiled")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
monitoring.register_event_listener(lambda name, **_: events.append(name))
def is_loaded():
    events.clear()
    jax.clear_caches()
    assert int(jax.jit(lambda x: x + 1)(1)) == 2
    return "/jax/compilation_cache/cache_hits" in events
found = [is_loaded(), is_loaded()]
(entry,) = pathlib.Path("compiled").glob("*-cache")
os.environ["STEPSTONE_SIGNING_KEY"] = "the key of a colleague"
entry.unlink()
is_loaded()
del os.environ["STEPSTONE_SIGNING_KEY"]
assert entry.exists()
print([*found, is_loaded()], file=sys.stderr)
"""


def test_a_compiled_program_is_loaded_only_if_this_user_signed_it(project):
    run = project.launch([sys.executable, "-c", COMPILING], JAX_COMPILATION_CACHE_DIR="")
    assert "[False, True, False]" in run.finish().text
