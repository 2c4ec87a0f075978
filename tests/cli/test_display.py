import io
import sys
import threading

import pytest

from tenuto.api import display
from tenuto.api.display import Display, never_silent, printable
from tenuto.core.events import Notice, Progress, PromptProgress

SHOW_CURSOR, HIDE_CURSOR = "\x1b[?25h", "\x1b[?25l"


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self._written = threading.Condition()

    def isatty(self):
        return True

    def write(self, text):
        with self._written:
            self._written.notify_all()
            return super().write(text)

    def shows(self, text):
        with self._written:
            return self._written.wait_for(lambda: text in self.getvalue(), timeout=60)


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(display, "monotonic", lambda: now[0])
    return now


def test_without_a_terminal_lines_are_sparse_and_estimate_the_time_left(clock, capsys):
    with Display(enabled=True) as show:
        for second in range(11):
            clock[0] = second
            show(PromptProgress(total=1100, cache=1000, processed=1000 + 10 * second, time_ms=0))
    assert capsys.readouterr().err.splitlines() == [
        "Reading the prompt: 1000 of 1100 tokens",
        "Reading the prompt: 1050 of 1100 tokens, 5 s left",
    ]


def test_a_task_of_unknown_size_shows_what_is_done(clock, capsys):
    with never_silent(), Display() as show:
        show(Progress("Fetching", 0, None))
        clock[0] = 60
        show(Progress("Fetching", 2_000_000, None))
    assert capsys.readouterr().err == "Fetching\nFetching: 2.0 MB\n"


@pytest.mark.parametrize(("enabled", "logged"), [(None, ["Mind this."]), (False, [])])
def test_a_library_without_a_terminal_draws_nothing(enabled, logged, capsys, caplog):
    with Display(enabled) as show:
        show(Progress("Loading", 1, 2))
        show(Notice("Mind this."))
    assert capsys.readouterr() == ("", "")
    assert caplog.messages == logged


def test_displays_share_a_terminal_and_the_last_one_restores_it(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(display, "BAR_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with Display() as first:
        first(Progress("Loading [bold]one", 1000, 4000))
        assert terminal.shows("Loading [bold]one") and terminal.shows("1.0 KB of 4.0 KB")
        with Display() as second:
            second(Progress("Loading two", 0, 1))
            second(Notice("[red]Mind\x1b[2J this."))
            assert terminal.shows("Loading two")
        first(Progress("Loading [bold]one", 2000, 4000))
        assert terminal.shows("2.0 KB of 4.0 KB")
        assert SHOW_CURSOR not in terminal.getvalue()
    assert terminal.shows(r"[red]Mind\x1b[2J this.")
    assert terminal.getvalue().count(HIDE_CURSOR) == terminal.getvalue().count(SHOW_CURSOR) == 1


def test_control_characters_are_spelled_out():
    assert printable("a\tb\r\n\x1b]0;é\x07\x9b") == "a\tb\n\\x1b]0;é\\x07\\x9b"
