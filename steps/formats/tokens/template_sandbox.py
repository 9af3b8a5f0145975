"""Run chat templates in a process of their own, which has limits on time and memory.

Jinja's sandbox keeps a template from Python's internals, but not from computing for ever: `9 ** (9 ** 9)` is a single
operation that nothing interrupts. The process runs this file as a script, so the file imports nothing of Stepstone's.
"""

import contextlib
import datetime
import functools
import json
import pickle
import resource
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

LONGEST_TEMPLATE = 2**18  # In characters.
LONGEST_RENDERING = 2**24  # In characters.
RENDERING_CPU_SECONDS = 10
RENDERING_MEMORY_BYTES = 2**30
OPEN, CLOSE = (f"\U0010fffd{word}\U0010fffd" for word in ("open", "close"))  # Printed around a generation block.
_TODAY = datetime.datetime(2024, 7, 26)  # Some templates print the date, and tokens must not depend on the clock.


class TemplateFailure(Exception):
    """A template gave no text. The message says why, and continues a sentence that begins with the template."""


class TemplateLimit(TemplateFailure):
    """A template went past one of the limits."""


class Sandbox:
    """The process that renders one template. It ends when this object is dropped, or when its owner dies."""

    def __init__(self, template: str) -> None:
        start = f"import runpy; runpy.run_path({__file__!r})['serve']()"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", start], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._template, self._lock = template, threading.Lock()
        self._close = weakref.finalize(self, _end, self._process)

    def render(self, variables: dict[str, Any]) -> str:
        assert self._process.stdin and self._process.stdout
        request = pickle.dumps((self._template, variables, RENDERING_CPU_SECONDS))
        with self._lock:
            try:
                self._process.stdin.write(request)
                self._process.stdin.flush()
                kind, text = pickle.load(self._process.stdout)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                if (status := self._process.wait()) == -signal.SIGPROF:
                    raise TemplateLimit(f"runs past the limit of {RENDERING_CPU_SECONDS} s for one text") from None
                raise TemplateLimit(f"ended the process that renders it, with status {status}") from None
            except BaseException:  # After an interrupt, the next answer would belong to this request.
                self._close()
                raise
        if kind != "text":
            raise (TemplateLimit if kind == "limit" else TemplateFailure)(text)
        return text


def check_syntax(template: str) -> None:
    """Parse a template. Compiling it would already compute its constant expressions."""
    import jinja2

    if len(template) > LONGEST_TEMPLATE:
        raise TemplateLimit(f"has {len(template):,} characters, and the limit is {LONGEST_TEMPLATE:,}")
    try:
        _environment().parse(template)
    except jinja2.TemplateSyntaxError as error:
        raise TemplateFailure(f"is no Jinja (line {error.lineno}: {error.message})") from None
    except (RecursionError, ValueError):
        raise TemplateLimit("nests deeper, or has a longer number, than Python's limit") from None


def serve() -> None:
    """Answer requests until the owner closes the pipe."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # The kernel then ends the process, even inside one operation.
    with contextlib.suppress(ValueError, OSError):  # The limit is lower already, or the system has none.
        resource.setrlimit(resource.RLIMIT_AS, (RENDERING_MEMORY_BYTES, RENDERING_MEMORY_BYTES))
    compiled = functools.cache(_environment().from_string)
    with contextlib.suppress(EOFError):
        while True:
            template, variables, seconds = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, seconds)
            try:
                answer = "text", compiled(template).render(variables)
                if len(answer[1]) > LONGEST_RENDERING:
                    answer = "limit", f"prints more than the limit of {LONGEST_RENDERING:,} characters"
            except MemoryError:
                answer = "limit", f"needs more memory than the limit of {RENDERING_MEMORY_BYTES // 2**20:,} MiB"
            except Exception as error:  # A template can fail in any way that Python can.
                answer = "failure", f"fails ({error!s:.500})"
            signal.setitimer(signal.ITIMER_PROF, 0)
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


def _environment() -> Any:
    """Return Jinja's sandbox, with the settings and functions that transformers gives it."""
    import jinja2.ext
    import jinja2.sandbox

    class Generation(jinja2.ext.Extension):
        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return jinja2.nodes.CallBlock(self.call_method("mark"), [], [], body).set_lineno(line)

        def mark(self, caller: Callable[[], str]) -> str:
            return OPEN + caller() + CLOSE

    def raise_exception(message: str) -> None:
        raise jinja2.TemplateError(message)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    sandbox.globals |= {"raise_exception": raise_exception, "strftime_now": _TODAY.strftime}
    return sandbox
