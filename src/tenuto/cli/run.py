"""`tenuto run`: one answer, or a chat."""

import json
import os
import select
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from tenuto import checks
from tenuto.cli import options
from tenuto.cli.partners import Partners
from tenuto.cli.source import Source, Talker
from tenuto.errors import SettingsError
from tenuto.files import encoding_of, expand, read_text
from tenuto.options import LoadOptions
from tenuto.settings import Settings, SettingsChanges, json_schema

if TYPE_CHECKING:
    from tenuto.cli.answer import Answer

Model = Annotated[
    str,
    Argument(metavar="MODEL", help="A name such as smollm2:360m, a repository, file, URL or team."),
]
Prompt = Annotated[
    list[str] | None, Argument(metavar="PROMPT", help="Piped input is put before it.")
]
System = Annotated[str | None, Option(metavar="TEXT", help="The system prompt.")]
Template = Annotated[
    str | None, Option(metavar="NAME|FILE", help="A chat template to use instead of the model's.")
]
Temperature = Annotated[float | None, Option(help="0 always picks the likeliest token.")]
Seed = Annotated[int | None, Option(help="The same seed gives the same answer.")]
MaxTokens = Annotated[int | None, Option(help="The longest answer, in tokens.")]
Stop = Annotated[
    list[str] | None, Option(metavar="TEXT", help="End the answer before this. May be repeated.")
]
TopK = Annotated[int | None, Option(help="Choose among this many tokens. 0: all.")]
TopP = Annotated[
    float | None, Option(help="Choose among the tokens that make up this probability.")
]
MinP = Annotated[float | None, Option(help="Skip tokens below this share of the likeliest.")]
RepeatPenalty = Annotated[float | None, Option(help="Above 1, recent tokens become less likely.")]
RepeatLastN = Annotated[int | None, Option(help="How many tokens count as recent. -1: all.")]
PresencePenalty = Annotated[
    float | None, Option(help="Lowers each token that the answer has used.")
]
FrequencyPenalty = Annotated[float | None, Option(help="Lowers a token once for each use.")]
Format = Annotated[
    str | None,
    Option("--format", metavar="json|SCHEMA|FILE", help="Answer in JSON, or by a JSON schema."),
]
Think = Annotated[
    bool | None, Option("--think/--no-think", help="Whether a model that can think does so first.")
]
Draft = Annotated[
    str | None,
    Option(metavar="MODEL|ngram|auto|off", help="Who guesses ahead. It changes only the speed."),
]
Small = Annotated[
    list[str] | None,
    Option(metavar="MODEL", help="Writes what it is sure of. May be repeated, smallest first."),
]
Threshold = Annotated[
    float | None, Option(help="The confidence that --small needs. 0: it writes all, 1: nothing.")
]
Plausibility = Annotated[
    float | None,
    Option(help="The share of the larger model's top probability that such a token needs."),
]
PreviewWith = Annotated[
    str | None,
    Option(
        "--preview", metavar="SMALL", help="Show this model's guess at what comes next, dimmed."
    ),
]
Host = Annotated[
    str | None, Option(metavar="URL", help="Use this Tenuto, Ollama or OpenAI server.")
]
Local = Annotated[bool, Option("--local", help="Load the model here, even if a server is running.")]
KeepAlive = Annotated[
    str | None,
    Option(
        "--keep-alive",
        "--keepalive",
        metavar="TIME",
        help="How long a server keeps the model, such as 10m. -1: for ever.",
    ),
]


@options.with_load_options
def run(
    model: Model,
    prompt: Prompt = None,
    system: System = None,
    template: Template = None,
    temperature: Temperature = None,
    seed: Seed = None,
    max_tokens: MaxTokens = None,
    stop: Stop = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repeat_penalty: RepeatPenalty = None,
    repeat_last_n: RepeatLastN = None,
    presence_penalty: PresencePenalty = None,
    frequency_penalty: FrequencyPenalty = None,
    answer_format: Format = None,
    think: Think = None,
    draft: Draft = None,
    small: Small = None,
    threshold: Threshold = None,
    plausibility: Plausibility = None,
    preview: PreviewWith = None,
    host: Host = None,
    local: Local = False,
    keep_alive: KeepAlive = None,
    *,
    load_options: LoadOptions,
    as_json: options.Json = False,
) -> None:
    """Answer a prompt, or chat if there is none."""
    from tenuto.cli.previewer import Previewer
    from tenuto.cli.screen import can_preview

    changes = SettingsChanges(
        temperature=temperature, seed=seed, max_tokens=max_tokens, stop=stop or None,
        top_k=top_k, top_p=top_p, min_p=min_p, format=_read_format(answer_format),
        repeat_penalty=repeat_penalty, repeat_last_n=repeat_last_n,
        presence_penalty=presence_penalty, frequency_penalty=frequency_penalty,
    )  # fmt: skip
    Settings().updated(changes)  # a mistake should not wait for a download
    preview = preview if can_preview() and not as_json else None
    partners = Partners(draft, tuple(small or ()), threshold, plausibility, preview)
    source = Source(model, template, load_options, host, local, keep_alive, partners)
    question = None if _at_terminal() and not (prompt or as_json) else read_question(prompt)
    with source.open() as loaded, Previewer(loaded, preview, load_options) as previewer:
        settings = {name: value for name, value in changes.items() if value is not None}
        settings |= partners.settings(loaded.defaults.cascade)
        if question is None:
            _chat(loaded, previewer.chat, system, think, settings)
        else:
            reply = previewer.chat(question, system=system, think=think, **settings)
            _answer(loaded, reply, as_json=as_json)


def read_question(words: list[str] | None) -> str:
    """The piped input and the prompt."""
    parts = ["" if _at_terminal() else _piped_input(), " ".join(words or ())]
    if question := "\n\n".join(part for part in parts if part.strip()):
        return question
    raise SettingsError(
        "There is no prompt. Give one after the model's name, or pipe it in.\n"
        "A chat needs `tenuto run` on a terminal, and no --json."
    )


def _at_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def _piped_input() -> str:
    if sys.stdin is None:
        return ""
    with suppress(OSError, ValueError):  # not everything can be waited for
        if not select.select([sys.stdin], [], [], 2.0)[0]:
            print("Waiting for piped input. If there is none, add </dev/null.", file=sys.stderr)
    data = sys.stdin.buffer.read()
    text = data.decode(encoding_of(data), errors="replace")
    if "\0" in text:
        raise SettingsError("The piped input is not text. Convert it to UTF-8 text first.")
    return text.rstrip("\r\n")


def _read_format(text: str | None) -> str | dict[str, Any] | None:
    if text is None or text == "json":
        return text
    inline = text.lstrip().startswith("{")
    if not (inline or os.path.lexists(expand(text))):
        raise checks.invalid("--format", text, "json, a JSON schema, or a file that holds one")
    source = text if inline else read_text(text)
    try:
        schema = json.loads(source)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"The schema of --format is not JSON: {error}. Correct it.") from None
    return json_schema("The schema of --format", schema)


def _answer(model: Talker, reply: "Answer", *, as_json: bool) -> None:
    from tenuto.cli.answer import print_json, print_speed, stream

    result = stream(reply, show_text=not as_json)
    if as_json:
        print_json(model.name, result)
    else:
        print_speed(result)
    if result.finish_reason == "cancelled":
        raise Exit(130)


def _chat(
    model: Talker,
    start: Callable[..., "Answer"],
    system: str | None,
    think: bool | None,
    settings: dict[str, Any],
) -> None:
    from tenuto.cli.chat import Chat
    from tenuto.cli.editor import typed_entries
    from tenuto.cli.transcript import Transcript

    Chat(model, Transcript(system, settings), think, start).run(typed_entries())
