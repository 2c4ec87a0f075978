"""Shows one answer: its text on standard output, everything about it on standard error."""

import dataclasses
import json
import sys
from typing import TYPE_CHECKING

import typer

from tenuto.display import Display, printable
from tenuto.events import Failed, Notice, PromptProgress, Result, Text

if TYPE_CHECKING:
    from tenuto.reply import Reply


class _Thoughts:
    """Thinking is not the answer: it goes to standard error, dimmed, and ends its own line."""

    def __init__(self) -> None:
        self._open = False

    def show(self, event: Text) -> None:
        if event.thinking:
            typer.secho(printable(event.thinking), dim=True, err=True, nl=False)
            self._open = True
        if event.text:
            self.end()

    def end(self) -> None:
        if self._open:
            say("\n")
            self._open = False


def stream(reply: "Reply", *, show_text: bool = True, told: set[str] | None = None) -> Result:
    """Follows `reply` to its end, or cancels it at Ctrl-C. Notices in `told` are not repeated."""
    told = set() if told is None else told
    shown, thoughts = "", _Thoughts()
    with reply, Display(enabled=True) as display:
        try:
            for event in reply.events():
                match event:
                    case Notice(text) if text not in told:
                        told.add(text)
                        display(event)
                    case PromptProgress():
                        display(event)
                    case Text(text) if show_text:
                        display.clear()
                        thoughts.show(event)
                        shown += text
                        write(text)
                    case Failed(error):
                        thoughts.end()
                        write("\n" if shown else "")
                        raise error
        except KeyboardInterrupt:
            reply.cancel()
        result = reply.result()
    thoughts.end()
    if show_text:
        write(result.text[len(shown) :] + ("" if result.text.endswith("\n") else "\n"))
    return result


def print_json(model_name: str, result: Result) -> None:
    fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    del fields["logprobs"]  # the command line cannot ask for them
    fields["timings"] = dataclasses.asdict(result.timings)
    fields["tool_calls"] = [
        {"id": call.id, "name": call.name, "arguments": dict(call.arguments)}
        for call in result.tool_calls
    ]
    print(json.dumps({"model": model_name, **fields}))


def print_speed(result: Result) -> None:
    timings = result.timings
    speed = f"{timings.predicted_n} token{'' if timings.predicted_n == 1 else 's'}"
    if timings.predicted_per_second:  # one token alone has no speed
        speed += f" at {timings.predicted_per_second:.1f} tokens/s"
    prompt = f"; prompt: {timings.prompt_n} at {timings.prompt_per_second:.0f} tokens/s"
    if not (timings.prompt_n or timings.cache_n):  # stopped early, or a server did not say
        prompt = ""
    cached = f", {timings.cache_n} cached" if timings.cache_n else ""
    ending = {
        "stop": "",
        "length": "Hit max_tokens or the context. ",
        "cancelled": "Stopped. ",
    }[result.finish_reason]
    typer.secho(f"{ending}{speed}{prompt}{cached}", dim=True, err=True)


def say(text: str) -> None:
    """Tells the user something that is not part of an answer."""
    typer.echo(printable(text), err=True)


def write(text: str) -> None:
    at_terminal = sys.stdout is not None and sys.stdout.isatty()
    print(printable(text) if at_terminal else text, end="", flush=True)
