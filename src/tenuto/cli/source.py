"""Where `tenuto run` gets its model: from the server that is named, one that runs, or a file."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from tenuto.api.display import Display
from tenuto.cli.options import TeamOptions
from tenuto.core import checks
from tenuto.core.errors import SettingsError, TenutoError
from tenuto.core.options import LoadOptions
from tenuto.core.settings import Settings
from tenuto.core.team import DRAFT_MODES

if TYPE_CHECKING:
    from tenuto.api.model import LoadedModel
    from tenuto.api.remote.model import RemoteModel
    from tenuto.api.remote.third_party import ThirdPartyModel

ChatModel: TypeAlias = "LoadedModel | RemoteModel | ThirdPartyModel"


@dataclass(frozen=True)
class Source:
    model: str
    template: str | None
    options: LoadOptions
    host: str | None = None
    local: bool = False
    keep_alive: str | None = None
    team: TeamOptions = field(default_factory=TeamOptions)
    preview: str | None = None
    api_key: str | None = field(default=None, repr=False)
    adapter: str | None = None
    projector: str | None = None

    def __post_init__(self) -> None:
        if self.preview is not None and self.preview.strip() in ("", *DRAFT_MODES):
            raise checks.invalid("--preview", self.preview, "a small model, such as smollm2:135m")
        if self.host is not None and self.local:
            raise SettingsError("--host and --local contradict each other. Give one of them.")
        if self.host is not None and self._decides_how_to_load:
            raise SettingsError(
                "A server decides how it loads its models. "
                "With --host, leave out --template, --adapter, --projector and all load options "
                "but --context."
            )

    def open(self) -> AbstractContextManager[ChatModel]:
        if self.host is not None:
            return self._at(self.host)
        if not (self.local or self._decides_how_to_load):
            from tenuto.api.remote.probe import running_server

            partners = Settings().updated(self.team.to_load).partners
            if (url := running_server()) and all(map(is_name, (self.model, *partners))):
                return self._at_found(url)
        return self._here()

    def _here(self) -> "LoadedModel":
        load = partial(load_showing_progress, self.model, self.template, self.options)
        load = partial(load, adapter=self.adapter, projector=self.projector)
        if self.preview and not (self.team.draft or self.team.small):
            return load(draft=self.preview)
        return load(**self.team.to_load)

    @property
    def _decides_how_to_load(self) -> bool:
        has_files = (self.template, self.adapter, self.projector) != (None, None, None)
        return has_files or replace(self.options, context=None) != LoadOptions()

    def _at(self, url: str) -> AbstractContextManager[ChatModel]:
        from tenuto.api.remote.connection import Connection
        from tenuto.api.remote.model import RemoteModel
        from tenuto.api.remote.peers import Ollama, OpenAI
        from tenuto.api.remote.probe import VERSION_HEADER
        from tenuto.api.remote.third_party import ThirdPartyModel

        connection, context = Connection(url, self.api_key), self.options.context
        keep_alive: Any = self.keep_alive
        if keep_alive and keep_alive.removeprefix("-").isdecimal():
            keep_alive = int(keep_alive)  # Ollama takes seconds only as a number
        greeting = connection.greeting()
        if VERSION_HEADER in greeting.headers:
            with Display(enabled=True) as display:
                team = self.team.to_load
                return RemoteModel(connection, self.model, display, context, keep_alive, team)
        if greeting.content == b"Ollama is running":
            peer = Ollama(context, keep_alive)
            return nullcontext(ThirdPartyModel(connection, peer, self.model, context))
        if context or self.keep_alive:
            raise SettingsError("OpenAI's API has no --context or --keep-alive. Leave them out.")
        path = "/chat/completions" if connection.address.path else "/v1/chat/completions"
        return nullcontext(ThirdPartyModel(connection, OpenAI(path), self.model))

    @contextmanager
    def _at_found(self, url: str) -> Iterator[ChatModel]:
        """Uses a server that was found running. Its errors then mention --local."""
        from tenuto.api.remote import ServerError

        try:
            with self._at(url) as model:
                yield model
        except ServerError as error:
            raise ServerError(f"{error}\nWith --local, the model runs without it.") from error


def load_showing_progress(
    model: str, template: str | None, load_options: LoadOptions, **others: Any
) -> "LoadedModel":
    from tenuto.api.load import load
    from tenuto.text.template import read_template

    with Display(enabled=True) as display:
        source = None if template is None else read_template(template).source
        return load(model, template=source, progress=display, **vars(load_options), **others)


def is_name(model: str) -> bool:
    """Whether `model` is a name that means the same on a server, and not a path or a URL."""
    from tenuto.store.references import check_host, only_name, parse_reference

    try:
        check_host(name := only_name(model))
        return parse_reference(model) == name
    except TenutoError:
        return False
