"""Fork a supervisor for each connection that the launcher hands over."""

import os
import signal
import socket
import sys

from executor.process.channel import Channel
from executor.process.family import handle_stops
from executor.process.supervisor import supervise


def serve(control_descriptor: int) -> None:
    control = socket.socket(fileno=control_descriptor)
    del sys.argv[1:]
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    handle_stops(signal.SIG_IGN)  # The launcher may still need the spawner, which exits when the launcher does.
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        if os.fork() == 0:
            control.close()
            supervise(Channel(descriptors[0], descriptors[0]))
            return  # Only a worker gets here, to exit as any Python program does.
        os.close(descriptors[0])
    os._exit(0)
