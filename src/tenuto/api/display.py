"""Shows progress and notices on standard error: bars on a terminal, else a few plain lines."""

import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from tenuto.core import forks
from tenuto.core.events import Notice, Progress, PromptProgress
from tenuto.core.units import format_bytes

if TYPE_CHECKING:
    import rich.progress

BAR_DELAY_SECONDS = 0.2  # a quicker task's bar would only flicker, and importing rich is slow
LINE_INTERVAL_SECONDS = 5.0

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_NEVER_SILENT = ContextVar("never_silent", default=False)


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a terminal cannot obey them."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r", ""))


@contextmanager
def never_silent() -> Iterator[None]:
    """Within it, a `Display()` is on even without a terminal. Commands run in it."""
    token = _NEVER_SILENT.set(True)
    try:
        yield
    finally:
        _NEVER_SILENT.reset(token)


def _stderr_is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


class Display(AbstractContextManager["Display"]):
    """Call it with events. Leaving its `with` block removes whatever is still drawn.

    `enabled=None` shows them only if standard error is a terminal, and otherwise logs the notices.
    """

    def __init__(self, enabled: bool | None = None) -> None:
        self._terminal = _stderr_is_terminal()
        self._shows = (self._terminal or _NEVER_SILENT.get()) if enabled is None else enabled
        self._logs = enabled is None
        self._tasks: dict[str, _Task] = {}
        self._lock = threading.Lock()

    def __exit__(self, *_: object) -> None:
        self.clear()

    def __call__(self, event: Progress | Notice | PromptProgress) -> None:
        if not self._shows:
            if self._logs and isinstance(event, Notice):
                logging.getLogger("tenuto").warning(printable(event.text))
            return
        match event:
            case Notice(text):
                _BARS.print(printable(text))
            case Progress(task, done_bytes, total_bytes):
                self._advance(printable(task), done_bytes, total_bytes, in_bytes=True)
            case PromptProgress(total=total, processed=processed):
                self._advance("Reading the prompt", processed, total, in_bytes=False)

    def clear(self) -> None:
        """Ends all tasks, so that other output can follow."""
        with self._lock:
            while self._tasks:
                _BARS.remove(self._tasks.popitem()[1])

    def _advance(self, name: str, done: int, total: int | None, *, in_bytes: bool) -> None:
        with self._lock:
            if total is not None and done >= total:
                if finished := self._tasks.pop(name, None):
                    _BARS.remove(finished)
                return
            if name not in self._tasks:
                self._tasks[name] = _Task(name, in_bytes, monotonic(), done)
            task = self._tasks[name]
            task.done, task.total = done, total
            if self._terminal:
                _BARS.draw(task)
            elif monotonic() >= task.next_line_at:
                task.next_line_at = monotonic() + LINE_INTERVAL_SECONDS
                _BARS.print(f"{name}: {task.status()}" if done or total else name)


@dataclass(eq=False)
class _Task:
    name: str
    in_bytes: bool
    started_at: float
    done_at_start: int  # what was cached or already downloaded says nothing about the speed
    done: int = 0
    total: int | None = None
    next_line_at: float = 0.0

    def status(self) -> str:
        if self.total is None:
            return format_bytes(self.done) if self.done else ""
        if self.in_bytes:
            amount = f"{format_bytes(self.done)} of {format_bytes(self.total)}"
        else:
            amount = f"{self.done} of {self.total} tokens"
        if self.done <= self.done_at_start:
            return amount
        seconds_each = (monotonic() - self.started_at) / (self.done - self.done_at_start)
        return f"{amount}, {_duration((self.total - self.done) * seconds_each)} left"


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


class _SharedBars:
    """A process has one standard error, so the tasks of all displays share one set of bars."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rows: dict[_Task, rich.progress.TaskID | None] = {}
        self._bars: rich.progress.Progress | None = None

    def print(self, line: str) -> None:
        with self._lock:
            if self._bars:
                self._bars.console.out(line, highlight=False)
            elif sys.stderr:
                print(line, file=sys.stderr, flush=True)

    def draw(self, task: _Task) -> None:
        with self._lock:
            if task not in self._rows:
                self._rows[task] = None
                timer = threading.Timer(BAR_DELAY_SECONDS, self._reveal, [task])
                timer.daemon = True
                timer.start()
            elif self._bars and (row := self._rows[task]) is not None:
                self._bars.update(row, completed=task.done, total=task.total, status=task.status())

    def remove(self, task: _Task) -> None:
        with self._lock:
            row = self._rows.pop(task, None)
            if self._bars and row is not None:
                if len(self._bars.task_ids) > 1:
                    self._bars.remove_task(row)
                else:
                    self._bars.stop()
                    self._bars = None

    def _reveal(self, task: _Task) -> None:
        with self._lock:
            if task in self._rows:
                self._bars = self._bars or _new_bars()
                self._rows[task] = self._bars.add_task(
                    task.name, completed=task.done, total=task.total, status=task.status()
                )
                self._bars.start()


def _new_bars() -> "rich.progress.Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn
    from rich.table import Column

    return Progress(
        TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
        BarColumn(bar_width=20),
        TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True),
        refresh_per_second=4,  # drawing takes a core from the model
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )


_BARS = _SharedBars()
forks.in_child(partial(_SharedBars.__init__, _BARS))
