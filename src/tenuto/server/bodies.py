"""What the bodies of requests have in common, in every API."""

import secrets
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    PlainValidator,
    StrictInt,
    model_validator,
)

from tenuto.api.model import LoadedModel
from tenuto.api.reply import Reply
from tenuto.core.checks import INT32_MAX
from tenuto.core.errors import SettingsError
from tenuto.core.settings import Settings, SettingsChanges
from tenuto.server.config import MAX_MESSAGES, MAX_VALUES
from tenuto.server.durations import parse_duration
from tenuto.server.replies import ReplyFormat
from tenuto.server.requests.transcript import Chunking, RequestSpec
from tenuto.store import teams


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and abs(value) < 2**64 else value


def _within(low: float, high: float) -> AfterValidator:
    """Clamps a number instead of refusing it, since other servers take any."""
    return AfterValidator(lambda number: min(max(number, low), high))


KeepAlive = Annotated[float, PlainValidator(parse_duration, json_schema_input_type=float | str)]
Whole = Annotated[int, BeforeValidator(_whole)]  # Ollama cuts 40.5 to 40
Count = Annotated[Whole, _within(-1, INT32_MAX)]  # -1: no limit
Context = Annotated[Whole, _within(0, INT32_MAX)]  # 0: the usual one
Share = Annotated[float, _within(0, 1)]
# Without `fail_fast`, each of a few million wrong items would get an error of its own.
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]
MessageList = Annotated[Objects, Field(max_length=MAX_MESSAGES)]

_TOKEN_FIELDS = ("prompt", "context", "logit_bias")
_SETTING_FIELDS = SettingsChanges.__optional_keys__ - {"specialists"}
_CHAT_FIELDS = {"system", "think", "truncate", "continue_final_message", "chat_template_kwargs"}
_TOOL_FIELDS = {"tools", "tool_choice", "parallel_tool_calls"}


class Body(BaseModel):
    """As in Go's JSON, the case of a field's name does not matter, and null is no value at all.

    Unknown fields are ignored, since clients send those of other servers and later versions.
    """

    @model_validator(mode="before")
    @classmethod
    def _lenient(cls, data: object) -> object:
        return lenient(data) if isinstance(data, dict) else data


def lenient(data: dict[str, Any]) -> dict[str, Any]:
    return {name.lower(): value for name, value in data.items() if value is not None}


def _check_values(fields: dict[str, Any]) -> None:
    """Limits the JSON values, since each is copied several times, even an empty list."""
    level = [value for name, value in fields.items() if name.lower() not in _TOKEN_FIELDS]
    count = 0
    while level := [value for value in level if isinstance(value, list | dict)]:
        if (count := count + sum(map(len, level))) > MAX_VALUES:
            raise SettingsError(f"The request has over {MAX_VALUES} JSON values. Send fewer.")
        level = [item for v in level for item in (v.values() if isinstance(v, dict) else v)]


def check_team(cascade: object, specialists: object) -> None:
    """Refuses the parts of a team that a request cannot bring."""
    if isinstance(cascade, dict) and cascade.get("route") is not None:
        raise SettingsError("A server runs no route of a client's. Give cascade a threshold.")
    if specialists:
        raise SettingsError(
            "A request cannot name specialists. Store the team with `tenuto create`, "
            "and ask for it by name."
        )


class LeasingRequest(Body):
    """A request that needs its model in memory."""

    model: Annotated[str, Field(min_length=1)]
    keep_alive: KeepAlive | None = None


class GenerationRequest(LeasingRequest):
    """The fields of every request for text. Ollama's `options` may hold any of them.

    An API's subclass adds its own fields, names its `reply_format`, and defines `begin`.
    """

    reply_format: ClassVar[type[ReplyFormat]]

    stream: bool = False
    num_ctx: Context = 0
    truncate: bool = True

    temperature: Annotated[float, _within(0, 100)] | None = None
    top_k: Count | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repeat_penalty: float | None = None
    repeat_last_n: Count | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: Whole | None = None
    stop: str | Texts | None = None
    ignore_eos: bool | None = None
    top_logprobs: int | None = None

    generation_id: Annotated[str, Field(pattern=r"^[A-Za-z0-9._~:-]{16,128}$")] | None = None
    chunking: Chunking | None = None
    pause_after_chunk: bool = False
    cancel_on_disconnect: bool = False  # even while it is paused
    prepare: bool = False  # it only reads the prompt
    return_progress: bool = False
    priority: int | None = None
    cache_salt: str | None = None
    user: str | int | None = None
    safety_identifier: str | int | None = None
    metadata: Annotated[Any, Field(description="Only its user_id is read")] = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    draft: str | None = None
    cascade: Annotated[Any, Field(description="{small, threshold, plausibility}, or false")] = None
    specialists: Annotated[Any, Field(description="Refused: only a stored team has them")] = None
    preview: bool = False

    options: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _with_options(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        _check_values(data)
        fields = lenient(data)
        options = fields.get("options")
        return lenient(options) | fields if isinstance(options, dict) else fields

    @model_validator(mode="after")
    def _can_be_served(self) -> Self:
        if isinstance(self.cascade, dict):
            self.cascade = lenient(self.cascade)
        check_team(self.cascade, self.specialists)
        if self.pause_after_chunk and not self.stream:
            raise ValueError("pause_after_chunk needs a stream. Set stream to true.")
        return self

    @abstractmethod
    def begin(self, model: LoadedModel, choice: int) -> Reply:
        """Starts the generation of one choice. It runs in a worker thread, and may block."""

    @property
    def choices(self) -> int:
        """How many answers it asks for."""
        return 1

    @property
    def limit(self) -> int | None:
        """Of the answer's tokens. An API overrides this unless its field is `max_tokens`."""
        return getattr(self, "max_tokens", None)

    def spec(self) -> RequestSpec:
        """What the server remembers of it. A wrong setting raises here, before any model loads."""
        if self.pause_after_chunk and self.choices > 1:
            raise SettingsError("pause_after_chunk needs a single choice. Leave out n.")
        changes: Mapping[str, Any] = self.changes()
        Settings().updated(changes)
        return RequestSpec(
            id=self.generation_id or secrets.token_hex(16),
            model=self.model,
            reply_format=self.reply_format.name,
            details=self.details(),
            choices=self.choices,
            chunking=self.chunking or ("phrase" if self.pause_after_chunk else "token"),
            pause_after_chunk=self.pause_after_chunk,
            progress=self.return_progress,
            context=self.num_ctx or None,
            team={name: changes[name] for name in teams.SETTINGS if name in changes},
        )

    def changes(self, choice: int = 0) -> SettingsChanges:
        """The settings that it gives: a field that has a setting's name gives that setting."""
        changes = cast(SettingsChanges, {k: v for k, v in self if k in _SETTING_FIELDS})
        if self.seed is not None and self.seed != -1:  # each choice has a seed of its own
            changes["seed"] = (self.seed + choice) % 2**64
        if self.repeat_penalty is not None and self.repeat_penalty <= 0:  # clients send 0 for none
            changes["repeat_penalty"] = 1
        changes["max_tokens"] = 0 if self.prepare else self.limit
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        changes["stop"] = stop and list(filter(None, stop))
        return changes | SettingsChanges(user=self._user(), preview=self.preview and self.stream)

    def _user(self) -> str | None:
        """Requests are one user's only if all the names that they give are the same."""
        tagged = self.metadata.get("user_id") if isinstance(self.metadata, dict) else None
        given = (self.user, self.safety_identifier, tagged)
        return "\n".join(sorted({str(name) for name in given if name not in (None, "")})) or None

    def details(self) -> dict[str, Any]:
        """What its reply format must know of it, as JSON."""
        return {"preview": True} if self.changes()["preview"] else {}

    def chat_options(self) -> dict[str, Any]:
        """The keywords of `LoadedModel.chat` for which this API has a field of the same name."""
        return {name: value for name, value in self if name in _CHAT_FIELDS | _TOOL_FIELDS}
