"""How commands declare options, and those that several share, singly or in groups."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, Self

from typer import Argument, Option

from tenuto.cli.inputs import read_format
from tenuto.core.errors import SettingsError
from tenuto.core.options import CacheType, DeviceChoice, Kernels, LoadOptions, Numa
from tenuto.core.settings import Settings
from tenuto.core.team import Cascade, as_json, cascade_of

CASCADE_FIELDS = ("small", "threshold", "plausibility")


def option(usage: str, help_text: str, **limits: Any) -> Any:
    """`usage` is as in "--file -f FILE": flags, unless the parameter's name gives the flag, and
    perhaps the name of the value."""
    flags = [word for word in usage.split() if word.startswith("-")]
    metavar = next((word for word in usage.split() if word not in flags), None)
    return Option(*flags, metavar=metavar, help=help_text, **limits)


def argument(name: str, help_text: str) -> Any:
    return Argument(metavar=name, help=help_text)


Model = Annotated[
    str, argument("MODEL", "A name such as smollm2:360m, a repository, file, URL or team.")
]
Prompt = Annotated[list[str] | None, argument("PROMPT", "Piped input is put before it.")]
System = Annotated[str | None, option("TEXT", "The system prompt.")]
Template = Annotated[
    str | None, option("NAME|FILE", "A chat template to use instead of the model's.")
]
Host = Annotated[str | None, option("URL", "The server. Default: TENUTO_HOST, or 127.0.0.1:11434.")]
ApiKey = Annotated[
    str | None, option("KEY", "The server's. Only the one at TENUTO_HOST gets TENUTO_API_KEY.")
]
Json = Annotated[bool, option("--json", "Print the result as JSON.")]


@dataclass(frozen=True)
class OptionGroup:
    """A decorator that shows `options` in place of a command's `parameter`.

    The command is then called with `make(**values)` for that parameter.
    """

    parameter: str
    make: Callable[..., object]
    options: Sequence[Parameter]

    def only(self, *names: str) -> Self:
        return replace(self, options=[option for option in self.options if option.name in names])

    def without(self, *names: str) -> Self:
        return self.only(*(option.name for option in self.options if option.name not in names))

    def __call__(self, command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def expanded(**arguments: Any) -> None:
            values = {one.name: arguments.pop(one.name, one.default) for one in self.options}
            command(**arguments, **{self.parameter: self.make(**values)})

        parameters = [
            parameter.replace(kind=Parameter.KEYWORD_ONLY)
            for own in signature(command).parameters.values()
            for parameter in (self.options if own.name == self.parameter else [own])
        ]
        expanded.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        expanded.__annotations__ = {one.name: one.annotation for one in parameters}
        return expanded


def row(usage: str, kind: Any, help_text: str, default: object = None) -> Parameter:
    """One option in a group's table. Its value is named after its flag."""
    name = usage.split()[0].removeprefix("--").replace("-", "_")
    annotation = Annotated[kind, option(usage, help_text)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


_SETTINGS = (
    row("--temperature", float, "0 always picks the likeliest token."),
    row("--seed", int, "The same seed gives the same answer."),
    row("--max-tokens", int, "The longest answer, in tokens."),
    row("--stop TEXT", list[str], "End the answer before this. May be repeated."),
    row("--top-k", int, "Choose among this many tokens. 0: all."),
    row("--top-p", float, "Choose among the tokens that make up this probability."),
    row("--min-p", float, "Skip tokens below this share of the likeliest."),
    row("--repeat-penalty", float, "Above 1, recent tokens become less likely."),
    row("--repeat-last-n", int, "How many tokens count as recent. -1: all."),
    row("--presence-penalty", float, "Lowers each token that the answer has used."),
    row("--frequency-penalty", float, "Lowers a token once for each use."),
    row("--format json|SCHEMA|FILE", str, "Answer in JSON, or by a JSON schema."),
)
_TEAM = (
    row("--draft MODEL|ngram|auto|off", str, "Who guesses ahead. It changes only the speed."),
    row("--small MODEL", list[str], "Writes what it is sure of. May be repeated, smallest first."),
    row("--threshold", float, "The confidence that --small needs. 0: it writes all, 1: nothing."),
    row(
        "--plausibility",
        float,
        "The share of the larger model's top probability that such a token needs.",
    ),
)
_LOAD = (
    row(
        "--context TOKENS",
        int,
        "For one conversation. Default: the least of the model's own, 65536 and what fits.",
    ),
    row("--threads N", int, "Default: the physical cores that this process may use."),
    row("--memory-limit SIZE", str, "Such as 4GB. Default: 80% of the available memory."),
    row(
        "--kernels",
        Kernels,
        "auto: Tenuto's if possible. exact: or fail. stock: llama.cpp's.",
        "auto",
    ),
    row("--cache-type", CacheType, "How the KV cache stores its numbers.", "f16"),
    row("--device", DeviceChoice, "auto: use the GPUs, if any. cpu: do not.", "auto"),
    row("--gpu-layers N", int, "Layers on GPUs and workers. Default: all that fit."),
    row("--cpu-moe", bool, "Keep all experts on the CPU.", False),
    row("--n-cpu-moe N", int, "Keep the experts of the first N layers on the CPU."),
    row("--tensor-split A,B", str, "The devices' shares of layers, workers first."),
    row("--rpc HOST:PORT,..", list[str], "Also use these machines: see `tenuto worker`."),
    row("--numa", Numa, "isolate: stay on one memory node. interleave: spread over all.", "auto"),
    row("--prompt-cache SIZE|off", str, "Disk for prompts that have been read. Default: 10GB."),
)


@dataclass(frozen=True)
class TeamOptions:
    """The options that name other models to work with the main one."""

    draft: str | None = None
    small: list[str] | None = None
    threshold: float | None = None
    plausibility: float | None = None

    def __post_init__(self) -> None:
        """Checks the values now, before any download."""
        Settings().updated(self.settings(Cascade(("any",))))

    @property
    def to_load(self) -> dict[str, Any]:
        """The settings for `load`. A threshold alone must wait for the stored team's cascade."""
        return self.settings(None) if self.small else TeamOptions(self.draft).settings(None)

    def settings(self, own: Cascade | None) -> dict[str, Any]:
        """These options as settings in JSON, for a model whose default cascade is `own`."""
        given = {name: getattr(self, name) for name in CASCADE_FIELDS}
        given = {name: value for name, value in given.items() if value not in (None, [])}
        cascade = adjusted(own, given, way_out="--small MODEL") if given else None
        settings = {"draft": self.draft, "cascade": cascade}
        return {name: value for name, value in settings.items() if value is not None}


def adjusted(cascade: Cascade | None, changes: Mapping[str, Any], way_out: str) -> dict[str, Any]:
    """The cascade with `changes`, as JSON."""
    if not (cascade or "small" in changes):
        raise SettingsError(f"A {max(changes)} needs a small model. Name one with {way_out}.")
    return dict(as_json(cascade_of({**as_json(cascade or {}), **changes})))


def _settings(format: str | None = None, **values: Any) -> dict[str, Any]:
    """The settings that were given. They are checked now, before any download."""
    values["format"] = read_format(format)
    given = {name: value for name, value in values.items() if value not in (None, [])}
    Settings().updated(given)
    return given


def _load_options(
    cpu_moe: bool = False, n_cpu_moe: int | None = None, **values: Any
) -> LoadOptions:
    values["rpc"] = ",".join(values.get("rpc") or ())
    return LoadOptions(cpu_moe=cpu_moe or n_cpu_moe, **values)


with_settings = OptionGroup("settings", _settings, _SETTINGS)
with_team_options = OptionGroup("team", TeamOptions, _TEAM)
with_load_options = OptionGroup("load_options", _load_options, _LOAD)
