"""Carry connections between Unix sockets on two hosts, over TLS in which both sides show the same certificate.

Each end is a process of its own, so that it never waits for the interpreter of the process that uses it. It runs this
file, which imports only the standard library, and it ends when that process does.
"""

import asyncio
import contextlib
import signal
import ssl
import subprocess
import sys
from typing import Literal

_CHUNK_BYTES = 2**16

_open_ends: list[subprocess.Popen[bytes]] = []


def start_end(role: Literal["serve", "connect"], address: str, socket_path: str, certificate_path: str) -> None:
    """Start one end, and wait until it listens.

    "serve" listens on `address`, which is `host:port`, and passes connections on to the socket. "connect" listens on
    the socket, and passes them on to `address`. The file at `certificate_path` holds the private key too.
    """
    command = [sys.executable, "-I", __file__, role, address, socket_path, certificate_path]
    _open_ends.append(end := subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    if not (end.stdout and end.stdout.readline()):
        raise ConnectionError(f"cannot open a tunnel to JAX's coordinator at {address}")


def _context(is_server: bool, certificate_path: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # Only the holders of this one certificate pass, so a name would add nothing.
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(certificate_path)
    context.load_verify_locations(certificate_path)
    return context


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(_CHUNK_BYTES):
            writer.write(data)
            await writer.drain()


async def _run(role: str, address: str, socket_path: str, certificate_path: str) -> None:
    host, _, port = address.rpartition(":")
    host, is_server = host.strip("[]"), role == "serve"
    context = _context(is_server, certificate_path)

    async def pass_on(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):  # The caller tries again if this fails.
            if is_server:
                other_reader, other_writer = await asyncio.open_unix_connection(socket_path)
            else:
                other_reader, other_writer = await asyncio.open_connection(host, int(port), ssl=context)
            await asyncio.gather(_copy(reader, other_writer), _copy(other_reader, writer))

    if is_server:
        server = await asyncio.start_server(pass_on, host, int(port), ssl=context)
    else:
        server = await asyncio.start_unix_server(pass_on, socket_path)
    print("listening", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    server.close()


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):  # A gang that is told to stop must still save.
        signal.signal(number, signal.SIG_IGN)
    asyncio.run(_run(*sys.argv[1:]))
