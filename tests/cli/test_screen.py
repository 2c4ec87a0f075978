import io
import sys
from contextlib import nullcontext, suppress

import pyte
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from support.piped import result_of
from tenuto import EngineError, Failed, Notice, Preview, Text
from tenuto.cli.answer import stream
from tenuto.cli.screen import Screen

WIDTH, HEIGHT = 12, 5


class Emulator(pyte.Screen):
    """pyte, with two things that terminals have and it lacks."""

    def select_graphic_rendition(self, *codes, **_):
        """Dimmed text is kept as italics."""
        super().select_graphic_rendition(*({2: 3, 22: 23}.get(code, code) for code in codes))

    def draw(self, text):
        """A wide character that does not fit goes to the next line."""
        for character in text:
            self.cursor.x += self.cursor.x == self.columns - 1 and cell_len(character) == 2
            super().draw(character)


class Terminal(io.TextIOBase):
    def __init__(self, text=""):
        self.screen = Emulator(WIDTH, HEIGHT)
        self._stream = pyte.Stream(self.screen)
        self.write(text)

    def isatty(self):
        return True

    def write(self, text):
        self._stream.feed(text.replace("\n", "\r\n"))

    def text(self, *, dim):
        rows = ([self.screen.buffer[y][x] for x in range(WIDTH)] for y in range(HEIGHT))
        lines = ("".join(c.data if c.italics == dim else " " for c in row) for row in rows)
        return "\n".join(map(str.rstrip, lines)).strip("\n")


def attached(patch, text=""):
    terminal = Terminal(text)
    patch.setattr(sys, "stdout", terminal)
    for name, value in {"COLUMNS": WIDTH, "LINES": HEIGHT, "TERM": "xterm"}.items():
        patch.setenv(name, str(value))
    return terminal


class Played(nullcontext):
    """A reply of these events. A function among them is called instead."""

    def __init__(self, *events):
        super().__init__()
        self._events = events

    def events(self):
        for event in self._events:
            yield event() if callable(event) else event

    def cancel(self):
        pass

    def result(self):
        return result_of("".join(e.text for e in self._events if isinstance(e, Text)))


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("committed", "preview", "dimmed"),
    [
        ("The sky", " is blue today", "        is b\nlue today"),
        ("a", "\n\tb", "        b"),
        ("12345678", "天空是", "        天空\n是"),
        ("123456789", "天空", "         天\n空"),
        ("a", "\x1b[2J", " \\x1b[2J"),
        ("a", "1\n2\n3\n4\n5", " 1\n2\n3\n4"),
        ("123456789012", " full", ""),
        ("👩\u200d💻", " unsure", ""),
    ],
)
@pytest.mark.parametrize("above", ["", "\n" * HEIGHT], ids=["top", "bottom"])
def test_a_preview_is_drawn_where_its_text_would_be(committed, preview, dimmed, above, monkeypatch):
    terminal, screen = attached(monkeypatch, above), Screen()
    screen.show(committed, preview)
    assert terminal.text(dim=True) == dimmed
    screen.show("!")
    assert terminal.text(dim=True) == ""
    assert terminal.text(dim=False) == Terminal(f"{committed}!").text(dim=False)


TEXTS = st.lists(st.sampled_from(["a", "word ", "12345678", "\n", "\t", "字"]), max_size=4).map(
    "".join
)


@settings(max_examples=50)
@given(st.lists(st.tuples(TEXTS, TEXTS), max_size=8))
def test_previews_leave_no_trace(steps):
    with pytest.MonkeyPatch.context() as patch:
        terminal, screen = attached(patch, "\n" * HEIGHT), Screen()
        for committed, preview in steps:
            screen.show(committed, preview)
        screen.show("$")
    plain = Terminal("".join(committed for committed, _ in steps) + "$")
    assert plain.text(dim=False).endswith(terminal.text(dim=False))  # it may have scrolled further
    assert terminal.text(dim=False).endswith("$") and not terminal.text(dim=True)
    assert terminal.screen.cursor.x == plain.screen.cursor.x


@pytest.mark.parametrize("ending", [None, interrupt, Failed(EngineError("It broke."))])
def test_a_preview_is_confirmed_and_what_is_left_goes_at_any_end(ending, monkeypatch):
    terminal, seen = attached(monkeypatch), []

    def look():
        seen.append(terminal.text(dim=True))

    with suppress(EngineError):
        stream(Played(Preview("It is\nso"), look, Text("It", (0,)), look, ending))
    assert seen == ["It is\nso", "   is\nso"]
    assert (terminal.text(dim=False), terminal.text(dim=True)) == ("It", "")


def test_a_notice_is_not_drawn_over_a_preview(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := attached(monkeypatch))
    stream(Played(Preview("A long guess"), Notice("Hm."), Preview("No"), Text("Yes", (0,))))
    assert (terminal.text(dim=False), terminal.text(dim=True)) == ("Hm.\nYes", "")


def test_a_pipe_gets_only_committed_text(capsys):
    stream(Played(Preview("No"), Text("Yes\x1b", (0,)), Preview(" or no")))
    assert capsys.readouterr().out == "Yes\x1b\n"
