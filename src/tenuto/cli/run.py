"""`tenuto run`: one answer, or a chat."""

from typing import Annotated, Any

from typer import Exit

from tenuto.cli import options
from tenuto.cli.inputs import from_terminal, read_image, read_question
from tenuto.cli.options import option
from tenuto.cli.source import Source
from tenuto.cli.suggesting import what_to_run
from tenuto.core.errors import SettingsError
from tenuto.core.messages import Message
from tenuto.core.options import LoadOptions

Model = Annotated[
    str | None,
    options.argument(
        "MODEL", "A name such as smollm2:360m, a repository, file, URL or team. None: list some."
    ),
]
Think = Annotated[
    bool | None, option("--think/--no-think", "Whether a model that can think does so first.")
]
HideThinking = Annotated[bool, option("--hidethinking", "Let it think, but do not show that.")]
Verbose = Annotated[bool, option("--verbose", "Show all the timings after each answer.")]
PreviewWith = Annotated[
    str | None, option("--preview SMALL", "Show this model's guess at what comes next, dimmed.")
]
Images = Annotated[
    list[str] | None, option("--image FILE", "A picture to ask about. May be repeated.")
]
AdapterOption = Annotated[
    str | None, option("--adapter REF", "A LoRA adapter: a GGUF, or a PEFT folder or repository.")
]
ProjectorOption = Annotated[
    str | None,
    option("--projector --mmproj FILE", "The model's image encoder, if it lies elsewhere."),
]
Host = Annotated[str | None, option("URL", "Use this Tenuto, Ollama or OpenAI server.")]
Local = Annotated[bool, option("--local", "Load the model here, even if a server is running.")]
KeepAlive = Annotated[
    str | None,
    option(
        "--keep-alive --keepalive TIME",
        "How long a server keeps the model, such as 10m. -1: for ever.",
    ),
]


@options.with_load_options
@options.with_settings
@options.with_team_options
def command(
    model: Model = None,
    prompt: options.Prompt = None,
    system: options.System = None,
    template: options.Template = None,
    *,
    image: Images = None,
    adapter: AdapterOption = None,
    projector: ProjectorOption = None,
    settings: dict[str, Any],
    think: Think = None,
    hide_thinking: HideThinking = False,
    verbose: Verbose = False,
    team: options.TeamOptions,
    preview: PreviewWith = None,
    host: Host = None,
    api_key: options.ApiKey = None,
    local: Local = False,
    keep_alive: KeepAlive = None,
    load_options: LoadOptions,
    as_json: options.Json = False,
) -> None:
    """Answer a prompt, or chat if there is none."""
    from tenuto.cli.answer import print_json, print_speed, stream
    from tenuto.cli.current import CurrentModel
    from tenuto.cli.screen import can_preview

    if model is None:
        raise SettingsError(f"Name a model to run.\n\n{what_to_run()}")
    preview = preview if can_preview() and not as_json else None
    source = Source(
        model,
        template,
        load_options,
        host,
        local,
        keep_alive,
        team,
        preview,
        api_key,
        adapter,
        projector,
    )
    images = tuple(map(read_image, image or ()))
    question = None if from_terminal() and not (prompt or as_json) else read_question(prompt)
    with CurrentModel(source) as current:
        settings |= team.settings(current.model.defaults.cascade)
        if question is None:
            from tenuto.cli.chat import ChatLoop, Showing
            from tenuto.cli.editor import typed_entries
            from tenuto.cli.transcript import ChatState

            showing = Showing(verbose, thinking=not hide_thinking)
            chat = ChatLoop(current, ChatState(system, settings), think, images, showing)
            chat.run(typed_entries(lambda: showing.history))
            return
        messages = [Message("user", question, images=images)]
        reply = current.chat(messages, system=system, think=think, **settings)
        result = stream(reply, show_text=not as_json, show_thinking=not hide_thinking)
        if as_json:
            print_json(current.model.name, result)
        else:
            print_speed(result, verbose=verbose)
    if result.finish_reason == "cancelled":
        raise Exit(130)
