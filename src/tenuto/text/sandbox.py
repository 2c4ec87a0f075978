"""Renders untrusted templates or Markdown within limits, in a small process that threads share."""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tenuto.core import forks
from tenuto.core.errors import TemplateError

CPU_SECONDS = 5.0  # processor time, so that a busy machine cannot fail a good template
MEMORY_BYTES = 1 << 30
SPARE_CHARS = 1 << 20  # what a template may write beyond four times its input

if sys.platform == "win32":
    _TIMED_OUT = 1
else:
    _TIMED_OUT = -signal.SIGPROF


class Sandbox:
    """Starts its process on demand, and again after a template has brought it down."""

    _process: subprocess.Popen[str] | None

    def __init__(self, share_of_time: float = 1, program: str = "sandbox_worker.py") -> None:
        self._share_of_time, self._program = share_of_time, Path(__file__).with_name(program)
        self._forget()
        forks.in_child(self._forget)
        atexit.register(self._stop)

    def warm_up(self) -> None:
        """Lets the process start while the caller does something else."""
        with self._lock:
            self._running()

    def render(self, source: str, variables: Mapping[str, Any] | None) -> tuple[str, str]:
        """`rendered` and the text, or `refused` or `failed` and what the template did wrong."""
        return self.call(source, variables, 4 * len(json.dumps(variables)) + SPARE_CHARS)

    def call(self, *arguments: object) -> tuple[str, Any]:
        """The program's outcome and its result, or `failed` and why."""
        request = json.dumps([*arguments, CPU_SECONDS * self._share_of_time])
        with self._lock:
            process = self._running()
            try:
                response = _exchange(process, request)
            except BaseException:  # Ctrl-C: the late response must not reach the next caller
                self._stop()
                raise
            if not response:
                timed_out = process.wait() == _TIMED_OUT
                self._stop()
                return "failed", "takes too long" if timed_out else "ended the process that ran it"
        outcome, text = json.loads(response)
        return outcome, text

    def _running(self) -> subprocess.Popen[str]:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self._process = _start(self._program)
        return self._process

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._process = None


def _start(program: Path) -> subprocess.Popen[str]:
    try:
        return subprocess.Popen(
            [sys.executable, "-S", "-P", program, str(MEMORY_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=os.environ
            | {"PYTHONPATH": os.pathsep.join(str(path) for path in sys.path if path)},
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )
    except OSError as error:
        raise TemplateError(f"Could not start Python to render a template: {error}.") from error


def _exchange(process: subprocess.Popen[str], request: str) -> str:
    """The response, or nothing if the process ended."""
    assert process.stdin and process.stdout
    with suppress(OSError):  # on Windows, a broken pipe is an invalid argument
        print(request, file=process.stdin, flush=True)
    return process.stdout.readline()


SANDBOX = Sandbox()
# For a template that comes with a request. A slow one must not hold up the models' own.
FOR_REQUESTS = Sandbox(share_of_time=0.1)
FOR_MARKDOWN = Sandbox(share_of_time=0.4, program="markdown.py")
