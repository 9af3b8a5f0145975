"""A server that has imported Stepstone, and forks a process for each Python command: `forker.py DESCRIPTOR`.

A request is a connection, with the files for the command's output. Over that connection comes one line of JSON with
the command, its folder and its environment. The answers are the process id, and then the exit status.
"""

import builtins
import gc
import importlib
import importlib.machinery
import json
import os
import runpy
import socket
import sys
import types

PRELOADED = ("executor.running.run", "steps.command", "steps.report.page", "importlib.metadata")


def serve(control):
    """Return only in a forked process, with the command that it is to run."""
    control.sendall(json.dumps(sorted({name.partition(".")[0] for name in sys.modules})).encode() + b"\n")
    while descriptors := socket.recv_fds(control, 1, 3)[1]:
        if (pid := os.fork()) == 0:
            control.close()
            if os.fork():  # The server need not wait for a grandchild.
                os._exit(0)
            return fork_and_report(*descriptors)
        os.waitpid(pid, 0)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def fork_and_report(descriptor, out, err):
    with socket.socket(fileno=descriptor) as connection, connection.makefile() as lines:
        command, folder, environment = json.loads(lines.readline())
        if pid := os.fork():
            try:
                connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            finally:
                os._exit(0)
        os.setsid()
        connection.sendall(b"%d\n" % os.getpid())
    for source, target in ((out, 1), (err, 2)):
        os.dup2(source, target)
        os.close(source)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    return command


def run_as_main(command):
    sys.orig_argv = command
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__builtins__ = builtins
    if command[1] == "-m":
        sys.argv, sys.path[0] = ["-m", *command[3:]], os.getcwd()
        runpy._run_module_as_main(command[2])
    else:
        script = main.__file__ = os.path.abspath(command[1])
        sys.argv, sys.path[0] = command[1:], os.path.dirname(os.path.realpath(script))
        main.__loader__ = importlib.machinery.SourceFileLoader("__main__", script)
        exec(compile(main.__loader__.get_data(script), script, "exec"), vars(main))


for module in PRELOADED:
    importlib.import_module(module)
gc.freeze()
command = serve(socket.socket(fileno=int(sys.argv[1])))
try:
    run_as_main(command)
except Exception as error:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)
    sys.exit(1)
