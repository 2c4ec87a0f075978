"""The chat's input line: editing, history and entries of several lines."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from tenuto.cli.answer import say
from tenuto.core.files import home
from tenuto.core.messages import valid_text
from tenuto.core.urls import all_public

_QUOTES = '"""'


def typed_entries(keeps_history: Callable[[], bool] = lambda: True) -> Iterator[str]:
    """What the user enters, until Ctrl-D."""
    session: PromptSession[str] = PromptSession(
        ">>> ",
        multiline=True,
        prompt_continuation=lambda _width, _line, wrapped: "" if wrapped else "... ",
        key_bindings=_keys(),
        history=_history(keeps_history),
        output=create_output(always_prefer_tty=True),
    )
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                say("To leave, type /bye or press Ctrl-D.")
        except EOFError:
            return


def unquoted(text: str) -> str:
    """`text` without the triple quotes around it, if it has them."""
    if text.startswith(_QUOTES) and text.removeprefix(_QUOTES).endswith(_QUOTES):
        return text[len(_QUOTES) : -len(_QUOTES)].strip("\n")
    return text


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        text = event.current_buffer.text.lstrip()
        if text.startswith((_QUOTES, "/")) and text.count(_QUOTES) % 2:
            new_line(event)
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


class _BestEffortHistory(FileHistory):
    def __init__(self, path: Path, is_wanted: Callable[[], bool]) -> None:
        super().__init__(path)
        self._is_wanted = is_wanted

    def store_string(self, string: str) -> None:
        if not self._is_wanted():
            return
        if string.lstrip().startswith(("/set", "/load")):  # it may name a model by a URL
            string = all_public(string)
        with suppress(OSError):  # a full disk must not end the chat
            super().store_string(valid_text(string))


def _history(is_wanted: Callable[[], bool]) -> History:
    path = home() / "history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
        path.open("rb").close()
    except OSError as error:
        say(f"What you type is not kept for next time: cannot use {path} ({error.strerror}).")
        return InMemoryHistory()
    return _BestEffortHistory(path, is_wanted)
