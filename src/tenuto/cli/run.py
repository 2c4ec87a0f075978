"""`tenuto run`: one answer, or a chat."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from tenuto.cli import options
from tenuto.cli.inputs import from_terminal, read_format, read_question
from tenuto.cli.partners import Partners
from tenuto.cli.source import Source, Talker
from tenuto.core.options import LoadOptions
from tenuto.core.settings import Settings, SettingsChanges

if TYPE_CHECKING:
    from tenuto.cli.answer import Answer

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
    model: options.Model,
    prompt: options.Prompt = None,
    system: options.System = None,
    template: options.Template = None,
    temperature: options.Temperature = None,
    seed: options.Seed = None,
    max_tokens: options.MaxTokens = None,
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
    draft: options.Draft = None,
    small: Small = None,
    threshold: Threshold = None,
    plausibility: Plausibility = None,
    preview: PreviewWith = None,
    host: Host = None,
    api_key: options.ApiKey = None,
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
        top_k=top_k, top_p=top_p, min_p=min_p, format=read_format(answer_format),
        repeat_penalty=repeat_penalty, repeat_last_n=repeat_last_n,
        presence_penalty=presence_penalty, frequency_penalty=frequency_penalty,
    )  # fmt: skip
    Settings().updated(changes)  # a mistake should not wait for a download
    preview = preview if can_preview() and not as_json else None
    partners = Partners(draft, tuple(small or ()), threshold, plausibility, preview)
    source = Source(model, template, load_options, host, local, keep_alive, partners, api_key)
    question = None if from_terminal() and not (prompt or as_json) else read_question(prompt)
    with source.open() as loaded, Previewer(loaded, preview, load_options) as previewer:
        settings = {name: value for name, value in changes.items() if value is not None}
        settings |= partners.settings(loaded.defaults.cascade)
        if question is None:
            _chat(loaded, previewer.chat, system, think, settings)
        else:
            reply = previewer.chat(question, system=system, think=think, **settings)
            _answer(loaded, reply, as_json=as_json)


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
    from tenuto.cli.chat import ChatLoop
    from tenuto.cli.editor import typed_entries
    from tenuto.cli.transcript import ChatState

    ChatLoop(model, ChatState(system, settings), think, start).run(typed_entries())
