"""A trial in a process of its own, since libllama ends the process on some bad files.

The child is `python -m MODULE REQUEST`. It writes lines of JSON: progress, and then verdicts or an
error, of which the last counts. Any other line is llama.cpp's complaint.

A verdict, a `ModelFileError` and an `UnsupportedModelError` are about the model, and may be
remembered. A child that is killed, lacks memory or hangs says nothing about the model, and raises
`EngineError` or `MemoryLimitError` even if it has given a verdict.
"""

import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from tenuto.backend import library
from tenuto.core import errors
from tenuto.core.errors import EngineError, MemoryLimitError, ModelFileError, TenutoError
from tenuto.core.events import Progress, Report
from tenuto.formats.header import Header

SILENT_SECONDS = 120  # without progress, beyond the time that a slow disk needs for the weights

_SLOW_DISK = 50e6  # bytes a second
_POLL_SECONDS = 0.02
_KILL_SECONDS = 5  # a process that waits for a dead disk cannot even be killed
_TASK = "Checking the model, this once"

if sys.platform == "win32":  # abort, access violation, illegal instruction, division, fast fail
    _CRASHES = (3, 0xC0000005, 0xC000001D, 0xC0000094, 0xC0000409)
else:
    _CRASHES = (-signal.SIGABRT, -signal.SIGSEGV, -signal.SIGILL, -signal.SIGFPE, -signal.SIGTRAP)


@dataclass
class _Ending:
    status: int = 0
    said: dict[str, Any] = field(default_factory=dict)  # the last verdict or error
    complaint: str = ""  # the last
    lacked_memory: bool = False

    @property
    def crashed(self) -> bool:
        return self.status in _CRASHES and not self.lacked_memory


def run_trial(module: str, header: Header, request: Mapping[str, object], report: Report) -> object:
    """The last verdict of the trial that `module` serves, called with `path` and the request."""
    total_bytes = header.size_bytes
    command = [module, json.dumps({"path": str(header.paths[0]), **request})]

    def run() -> _Ending:
        ending = _Ending()
        with closing(_Child(command)) as child:
            for line in child.lines(SILENT_SECONDS + total_bytes / _SLOW_DISK):
                if line.startswith('{"done_bytes"'):  # the bar stays until the trial is over
                    report(Progress(_TASK, json.loads(line)["done_bytes"] * 9 // 10, total_bytes))
                elif line.startswith('{"'):
                    ending.said = json.loads(line)
                else:
                    ending.complaint = re.sub(r"^\S+:\d+: ", "", line.strip())[:200]
                    ending.lacked_memory |= library.lacks_memory(line)
            ending.status = child.status
        return ending

    report(Progress(_TASK, 0, total_bytes))
    try:
        if (ending := run()).crashed and "verdict" in ending.said:
            ending = run()  # a crash that is the model's own happens again
    except TimeoutError as error:
        raise EngineError(
            f"The trial run of {header.paths[0]} {error}, and was ended. Check its disk and any "
            "workers, and try again."
        ) from None
    finally:
        report(Progress(_TASK, total_bytes, total_bytes))
    return _verdict(ending, header)


def _verdict(ending: _Ending, header: Header) -> object:
    path, reason = header.paths[0], ending.complaint or f"exit {ending.status}"
    if "error" in ending.said:
        raise getattr(errors, ending.said["kind"])(ending.said["error"])
    if "verdict" in ending.said and (ending.status == 0 or ending.crashed):
        return ending.said["verdict"]
    if ending.crashed:
        raise ModelFileError(
            f"{path} crashes llama.cpp ({reason}). The file may be damaged: get it again, or "
            "choose another build."
        )
    if ending.lacked_memory:
        raise MemoryLimitError(
            f"Memory ran out in the trial run of {path}. Close other programs, or set a lower "
            "--memory-limit, and try again."
        )
    if ending.status < 0:
        raise EngineError(
            f"The trial run of {path} was ended from outside, by signal {-ending.status}. The "
            "system does that when memory runs out. Try again, if need be with a lower "
            "--memory-limit."
        )
    raise EngineError(f"The trial run of {path} did not finish ({reason}). Try again.")


class _Child:
    """A thread reads its output, so that waiting for that can have a time limit."""

    def __init__(self, command: list[str]) -> None:
        path = os.pathsep.join(sys.path)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", *command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**os.environ, "PYTHONPATH": path, "GGML_NO_BACKTRACE": "1"},
            )
        except OSError as error:
            raise EngineError(f"Could not start Python for a trial run: {error}.") from error
        self._lines: SimpleQueue[bytes | None] = SimpleQueue()
        self._reader = threading.Thread(target=self._read, name="tenuto-trial", daemon=True)
        self._reader.start()

    @property
    def status(self) -> int:
        return self._process.returncode

    def close(self) -> None:
        self._process.kill()
        self._reader.join(_KILL_SECONDS)

    def lines(self, silent_seconds: float) -> Iterator[str]:
        """Until the process has ended. Raises TimeoutError."""
        deadline = monotonic() + silent_seconds
        while monotonic() < deadline:
            with suppress(Empty):
                if (line := self._lines.get(timeout=_POLL_SECONDS)) is None:
                    return
                if line.startswith(b'{"'):
                    deadline = monotonic() + silent_seconds
                yield line.decode(errors="replace")
        raise TimeoutError(f"made no progress for {silent_seconds:.0f} seconds")

    def _read(self) -> None:
        with self._process as process:
            for line in process.stdout or ():
                self._lines.put(line)
        self._lines.put(None)


def serve(trial: Callable[..., Iterable[object]]) -> None:
    """The child's side. `trial` yields its verdicts."""
    shortages = logging.StreamHandler()  # ggml logs what it could not allocate, and then aborts
    shortages.addFilter(lambda record: library.lacks_memory(record.getMessage()))
    library.log.addHandler(shortages)
    library.log.setLevel(logging.DEBUG)
    try:
        for verdict in trial(**json.loads(sys.argv[1])):
            _say(verdict=verdict)
    except TenutoError as error:
        _say(error=str(error), kind=type(error).__name__)


def advance(done_bytes: int) -> None:
    """Moves the parent's progress bar."""
    _say(done_bytes=done_bytes)


def _say(**fields: object) -> None:
    print(json.dumps(fields), flush=True)
