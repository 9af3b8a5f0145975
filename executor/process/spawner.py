"""Fork a supervisor for each connection that the launcher hands over, or a further spawner that preloads modules."""

import importlib
import os
import signal
import socket
import sys

from executor.process.channel import Channel
from executor.process.family import handle_stops
from executor.process.imports import PlannedModules
from executor.process.messages import SUPERVISOR, Preload
from executor.process.supervisor import supervise
from executor.process.watching.environment import preloaded_modules


def serve(control_descriptor: int) -> None:
    control = socket.socket(fileno=control_descriptor)
    del sys.argv[1:]
    handle_stops(signal.SIG_IGN)  # The launcher may still need the spawner, which exits when the launcher does.
    while True:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        wanted, descriptors, *_ = socket.recv_fds(control, 1, 1)
        if not descriptors:
            os._exit(0)
        if os.fork():
            os.close(descriptors[0])
            continue
        control.close()
        channel = Channel(descriptors[0], descriptors[0])
        if wanted == SUPERVISOR:
            supervise(channel)
            return  # Only a worker gets here, to exit as any Python program does.
        try:
            _import_ahead(channel.receive())
            channel.send("ready")
        except BaseException:  # The launcher then does without this spawner, and a worker reports the error.
            os._exit(0)
        control = socket.socket(fileno=descriptors[0])


def _import_ahead(preload: Preload) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.environ.update(preload.env)
    before, terminal = set(sys.modules), os.dup(2)
    sys.meta_path.insert(0, planned := PlannedModules(preload.sources))
    with open(os.devnull, "w") as nowhere:  # What libraries say of themselves belongs to no step's log.
        os.dup2(nowhere.fileno(), 2)
    for module in preload.modules:
        importlib.import_module(module)
    os.dup2(terminal, 2)
    os.close(terminal)
    sys.meta_path.remove(planned)
    preloaded_modules.extend(name for name in sys.modules if name not in before and "." not in name)
