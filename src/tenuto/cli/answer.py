"""Shows one answer: its text on standard output, everything about it on standard error."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Protocol

import typer

from tenuto.api.display import Display, printable
from tenuto.cli.screen import Screen, can_preview, write
from tenuto.core.events import Event, Failed, Notice, Preview, PromptProgress, Result, Text, Timings


class Answer(Protocol):
    """What is needed of a `Reply` to show it."""

    def events(self) -> Iterator[Event]: ...

    def result(self) -> Result: ...

    def cancel(self) -> None: ...


class _View:
    """Thinking is not the answer: it goes to standard error, dimmed, and ends its own line."""

    def __init__(self, display: Display, told: set[str], shows_thinking: bool) -> None:
        self.shown, self._shows_thinking = "", shows_thinking
        self._display, self._told = display, told
        self._screen, self._preview = Screen(), Preview("")
        self._thinking = False

    def show(self, event: Event) -> None:
        match event:
            case Notice(text) if text not in self._told:
                self._told.add(text)
                self._screen.show()
                self._display(event)
                self._screen.lose_column()
            case PromptProgress() if not self._screen.previewing:  # its bar needs the same line
                self._display(event)
            case Preview(text) if can_preview() and not self._thinking:
                self._preview = event
                if text:
                    self._display.clear()
                self._screen.show(preview=text)
            case Text(text):
                self._display.clear()
                if event.thinking and self._shows_thinking:
                    self._think(event.thinking)
                if text:
                    self._end_thinking()
                self.shown += text
                self._preview = self._preview.after(text)
                self._screen.show(text, self._preview.text)

    def end(self) -> None:
        self._screen.show()
        self._end_thinking()

    def _think(self, thinking: str) -> None:
        self._preview, self._thinking = Preview(""), True
        self._screen.show()
        typer.secho(printable(thinking), dim=True, err=True, nl=False)
        self._screen.lose_column()

    def _end_thinking(self) -> None:
        if self._thinking:
            say("\n")
            self._thinking = False


def stream(
    reply: Answer,
    *,
    show_text: bool = True,
    show_thinking: bool = True,
    told: set[str] | None = None,
) -> Result:
    """Follows `reply` to its end, or cancels it at Ctrl-C. Notices in `told` are not repeated."""
    with Display(enabled=True) as display:
        view = _View(display, set() if told is None else told, show_thinking)
        try:
            for event in reply.events():
                if isinstance(event, Failed):
                    view.end()
                    write("\n" if view.shown else "")
                    raise event.error
                if show_text or not isinstance(event, Text | Preview):
                    view.show(event)
        except KeyboardInterrupt:
            pass
        finally:
            reply.cancel()  # harmless if it has ended
            view.end()
        result = reply.result()
    if show_text:
        write(result.text[len(view.shown) :] + ("" if result.text.endswith("\n") else "\n"))
    return result


def print_json(model_name: str, result: Result) -> None:
    fields = dataclasses.asdict(result)
    del fields["logprobs"]  # the command line cannot ask for them
    print(json.dumps({"model": model_name, **fields}))


def print_speed(result: Result, *, verbose: bool = False) -> None:
    timings, written = result.timings, result.tokens_by_model
    endings = {"length": "Cut off by --max-tokens or --context. ", "cancelled": "Stopped. "}
    line = endings.get(result.finish_reason, "")
    line += f"{timings.predicted_n} token{'' if timings.predicted_n == 1 else 's'}"
    if timings.predicted_per_second:  # one token alone has no speed
        line += f" at {timings.predicted_per_second:.1f} tokens/s"
    if timings.prompt_n or timings.cache_n:  # else it stopped early, or a server did not say
        line += f"; prompt: {timings.prompt_n} at {timings.prompt_per_second:.0f} tokens/s"
    if timings.cache_n:
        line += f", {timings.cache_n} cached"
    if total := sum(written.values()):
        shares = ", ".join(f"{name} {count / total:.0%}" for name, count in written.items())
        line += printable(f"; written by {shares}")
    if timings.draft_n:
        line += f"; {timings.draft_n_accepted} of {timings.draft_n} tokens guessed ahead were right"
    typer.secho(line, dim=True, err=True)
    if verbose:
        say(_as_ollama_words_it(timings))


def _as_ollama_words_it(timings: Timings) -> str:
    """Scripts look for these labels. The load is not part of an answer's time here."""
    rows = {
        "total duration": f"{(timings.prompt_ms + timings.predicted_ms) / 1000:.3f}s",
        "prompt eval count": f"{timings.cache_n + timings.prompt_n} token(s)",
        "prompt eval cached": f"{timings.cache_n} token(s)",
        "prompt eval duration": f"{timings.prompt_ms / 1000:.3f}s",
        "prompt eval rate": f"{timings.prompt_per_second:.2f} tokens/s",
        "eval count": f"{timings.predicted_n} token(s)",
        "eval duration": f"{timings.predicted_ms / 1000:.3f}s",
        "eval rate": f"{timings.predicted_per_second:.2f} tokens/s",
    }
    return "\n".join(f"{label + ':':<22}{value}" for label, value in rows.items())


def say(text: str) -> None:
    """Tells the user something that is not part of an answer."""
    typer.echo(printable(text), err=True)
