"""A model on a Tenuto server, with the API of one that is loaded here."""

import json
import operator
import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import wait
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, NoReturn, Unpack

from tenuto.api.remote import ServerError
from tenuto.api.remote.connection import CHECK_SECONDS, Connection
from tenuto.api.remote.control import RemoteControl
from tenuto.api.reply import Reply, showing
from tenuto.core import checks
from tenuto.core.errors import DownloadError, EngineError, ModelNotFoundError, SettingsError
from tenuto.core.events import Progress, Report, Stats
from tenuto.core.files import StrPath
from tenuto.core.messages import Messages, json_value, parse_messages, valid_text
from tenuto.core.options import LoadOptions
from tenuto.core.settings import Settings, SettingsChanges
from tenuto.core.team import as_json
from tenuto.text.tools import parse_offer

_Controls = weakref.WeakValueDictionary[str | None, RemoteControl]


class ChatChanges(SettingsChanges, total=False):
    """The keywords of `LoadedModel.chat`. The server has their defaults."""

    system: str | None
    truncate: bool
    think: bool | str | None
    continue_final_message: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    tools: Iterable[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None


_CHAT_KEYWORDS = ChatChanges.__optional_keys__ - SettingsChanges.__optional_keys__


class RemoteModel(AbstractContextManager["RemoteModel"]):
    """Any number of threads and tasks may share it."""

    def __init__(
        self,
        connection: Connection,
        name: str,
        progress: bool | Report,
        context: int | None = None,
        keep_alive: float | str | None = None,
        team: Mapping[str, Any] | None = None,
    ) -> None:
        """`team` holds settings that each answer gets, over those that the server has stored."""
        self._team = _for_tenuto(team or {})
        if not isinstance(name, str):
            raise checks.invalid("model", name, "the name of a model on the server")
        self.url = connection.url
        self._connection, self._progress, self._closed = connection, progress, False
        self._common_fields = {
            "model": name,
            "num_ctx": LoadOptions(context).context,
            "keep_alive": json_value(keep_alive, "keep_alive"),
        }
        self._controls = _Controls()
        # The server keeps a paused generation whose client has left, so an exit must tell it.
        weakref.finalize(connection, _close_all, self._controls)
        with showing(progress) as report, connection.failures():
            described = self._load(name, report)
            for partner in Settings().updated(self._team).partners:
                _pull_if_absent(connection, partner, report)
            self.name: str = described["name"]
            self.system: str | None = described["system"]
            stored = _known(Settings, described["defaults"])
            self.defaults = Settings().updated(stored | self._team)
            self.context: int = described["context"]
            self.threads: int = described["threads"]
            self.kernels: str = described["kernels"]
            self.exact: bool = described["exact"]

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels its answers under way, but for those paused to disk. The model stays loaded."""
        self._closed = True
        _close_all(self._controls)

    def chat(self, messages: Messages, **changes: Unpack[ChatChanges]) -> Reply:
        """Starts the next answer of a conversation, and returns once the server has taken it."""
        settings: dict[str, Any] = dict(changes)
        request = {name: settings.pop(name, None) for name in _CHAT_KEYWORDS}
        offer = parse_offer(
            request["tools"], request["tool_choice"], request["parallel_tool_calls"]
        )
        request = json_value(request | {"tools": offer and offer.tools}, "A request")
        conversation = [message.as_dict() for message in parse_messages(messages, opens_files=True)]
        return self._start(request | {"messages": conversation}, settings)

    def prepare(self, messages: Messages, **changes: Unpack[ChatChanges]) -> Reply:
        """Has the server read a conversation ahead. Its last message may be unfinished."""
        return self.chat(messages, **changes | ChatChanges(max_tokens=0)).detached()

    def complete(
        self,
        prompt: str | Iterable[int],
        *,
        suffix: str | None = None,
        files: Mapping[str, str] | None = None,
        **changes: Unpack[SettingsChanges],
    ) -> Reply:
        """Starts to continue raw text or token ids, or to fill in before a `suffix`."""
        given = valid_text(prompt) if isinstance(prompt, str) else _token_ids(prompt, "The prompt")
        infill = json_value({"suffix": suffix, "files": files}, "A request")
        return self._start({"prompt": given, **infill}, changes)

    def restore(self, path: StrPath) -> NoReturn:
        raise ServerError("A server takes no saved generation. Use tenuto.restore(path) instead.")

    def stats(self) -> Stats:
        """Of all the server's clients together."""
        return Stats(**_known(Stats, self._ask("stats")))

    def tokenize(self, text: str, *, markers: bool = False) -> list[int]:
        """Without a BOS. With `markers`, the spelling of a control token becomes that token."""
        return list(self._ask("tokenize", text=valid_text(text), markers=markers)["tokens"])

    def detokenize(self, tokens: Iterable[int]) -> str:
        """The text of `tokens`. Control tokens have none."""
        return str(self._ask("detokenize", tokens=_token_ids(tokens, "tokens"))["text"])

    def _load(self, name: str, report: Report) -> Any:
        try:
            return self._describe(name, report)
        except ModelNotFoundError:
            _pull(self._connection, name, report)
        return self._describe(name, report)

    def _describe(self, name: str, report: Report) -> Any:
        report(Progress(task := f"Loading {name} at {self.url}", 0, None))
        try:
            return self._ask("describe")
        finally:
            report(Progress(task, 0, 0))

    def _ask(self, question: str, **fields: object) -> Any:
        return self._connection.call("POST", f"/api/loaded/{question}", self._body(fields))

    def _start(self, request: dict[str, Any], changes: Mapping[str, Any]) -> Reply:
        body = self._body(request | {"settings": self._team | _for_tenuto(changes)})
        response = self._connection.open("POST", "/api/generations", body)
        with self._connection.failures():
            control = RemoteControl(self._connection, response)
        self._controls[control.id] = control
        return Reply(control, partial(showing, self._progress))

    def _body(self, fields: dict[str, Any]) -> dict[str, Any]:
        if self._closed:
            raise EngineError("This model has been closed. Connect again.")
        return self._common_fields | fields


def checked(changes: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that were given, as JSON."""
    settings = Settings().updated(changes)
    if settings.cascade and settings.cascade.route:
        raise SettingsError(
            "A route is a Python function, which no server runs. Use tenuto.load, or a threshold."
        )
    values = vars(settings) | {"cascade": settings.cascade or False}
    given = (name for name, value in changes.items() if value is not None)
    return {name: json_value(as_json(values[name]), name) for name in given}


def obvious_model(connection: Connection, example: str = 'tenuto.connect(url, "{}")') -> str:
    """The one that the server has loaded, or else its only one."""
    for path in ("/api/ps", "/api/tags"):
        with connection.failures():
            names = [str(model["name"]) for model in connection.call("GET", path)["models"]]
        if len(names) == 1:
            return names[0]
    raise ModelNotFoundError(
        f"The server at {connection.url} has {', '.join(sorted(names)) or 'no models'}. "
        f"Name one: {example.format(min(names, default='smollm2:360m'))}."
    )


def _for_tenuto(changes: Mapping[str, Any]) -> dict[str, Any]:
    if (settings := checked(changes)).get("specialists"):
        raise SettingsError(
            "A server takes specialists only in a stored team. Store yours there with "
            "`tenuto create`, and connect to it by name."
        )
    return settings


def _pull_if_absent(connection: Connection, name: str, report: Report) -> None:
    try:
        connection.call("POST", "/api/show", {"model": name})
    except ModelNotFoundError:
        _pull(connection, name, report)


def _pull(connection: Connection, name: str, report: Report) -> None:
    response = connection.open("POST", "/api/pull", {"model": name})
    for line in connection.lines(response):
        match record := json.loads(line):
            case {"error": message}:
                raise DownloadError(message)
            case {"status": "success"}:
                return
            case {"status": str(stage), "completed": int(done_bytes)}:
                task = stage.replace("pulling", f"Downloading {name},", 1)
                report(Progress(task, done_bytes, record.get("total")))
    raise connection.lost(f"its download of {name} broke off")


def _close_all(controls: _Controls) -> None:
    """`valuerefs` is a copy, which another thread's new reply cannot disturb."""
    wait([control.close() for ref in controls.valuerefs() if (control := ref())], CHECK_SECONDS)


def _known(kind: type, record: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that `kind` has. A later version of the server may send more."""
    return {name: record[name] for name in kind.__annotations__ if name in record}


def _token_ids(values: Iterable[int], name: str) -> list[int]:
    """Checks that they are integers. Only the server knows their range."""
    with suppress(TypeError):
        if not isinstance(values, bytes):
            return list(map(operator.index, values))
    raise SettingsError(f"{name} must hold token ids: {values!r:.80}.")
