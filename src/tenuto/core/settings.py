"""How to generate with a model. Values are checked once, when they are set."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from types import MappingProxyType
from typing import Any, Literal, Self, TypedDict

from tenuto.core import checks, team
from tenuto.core.errors import SettingsError, concerning
from tenuto.core.messages import json_value
from tenuto.core.team import Cascade, Specialist

MAX_TOP_LOGPROBS = 20
MAX_STOP_STRINGS = 256
MAX_STOP_CHARS = 1024
MAX_SCHEMA_DEPTH = 32
MAX_SCHEMA_CHARS = 100_000
# llguidance follows `$ref`s by recursion, and a long enough chain of them overflows its stack.
MAX_SCHEMA_OBJECTS = 1000
MAX_SCHEMA_REFS = 100


class SettingsChanges(TypedDict, total=False):
    """The fields of `Settings` as keyword arguments. None keeps the model's default."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Iterable[str] | None
    max_tokens: int | None
    ignore_eos: bool | None
    logprobs: bool | None
    top_logprobs: int | None
    priority: int | None
    cache_salt: str | None
    user: str | None
    format: str | Mapping[str, Any] | type | None
    draft: team.Reference | None
    cascade: Cascade | Mapping[str, Any] | Literal[False] | None
    specialists: Iterable[Specialist | Mapping[str, Any]] | None
    preview: bool | None


@dataclass(frozen=True)
class Settings:
    """The settings of one generation. The defaults are Ollama's."""

    temperature: float = 0.8  # 0: always the likeliest token
    top_k: int = 40  # 0: no limit
    top_p: float = 0.9
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64  # how far back `repeat_penalty` looks; -1: the whole context
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None  # None or -1: a new one for each generation
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None  # None or -1: until the model ends or the context is full
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    priority: int = 0  # lower goes first, as in vLLM
    cache_salt: str | None = None  # a secret: those who have the same share every cached token
    user: str | None = None  # different users share only the cache of a system prompt and tools
    format: Literal["json"] | Mapping[str, Any] | None = None  # any JSON object, or a JSON schema
    draft: str = "auto"  # who guesses ahead, which changes no text: a model, "ngram" or "off"
    cascade: Cascade | None = None
    specialists: tuple[Specialist, ...] = ()
    preview: bool = False  # whether guesses are shown, as `Preview` events

    def __post_init__(self) -> None:
        checks.store(
            self,
            temperature=checks.number("temperature", self.temperature, 0, 100),
            top_k=max(0, checks.integer("top_k", self.top_k, -1)),
            top_p=checks.number("top_p", self.top_p, 0, 1),
            min_p=checks.number("min_p", self.min_p, 0, 1),
            repeat_penalty=checks.number("repeat_penalty", self.repeat_penalty, 0.01, 100),
            repeat_last_n=checks.integer("repeat_last_n", self.repeat_last_n, -1),
            presence_penalty=checks.number("presence_penalty", self.presence_penalty, -100, 100),
            frequency_penalty=checks.number("frequency_penalty", self.frequency_penalty, -100, 100),
            logit_bias=_logit_bias(self.logit_bias),
            seed=checks.unless_unset("seed", self.seed, 2**64 - 1),
            stop=_stop_strings(self.stop),
            max_tokens=checks.unless_unset("max_tokens", self.max_tokens, checks.INT32_MAX),
            ignore_eos=checks.flag("ignore_eos", self.ignore_eos),
            top_logprobs=checks.integer("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS),
            logprobs=checks.flag("logprobs", self.logprobs) or self.top_logprobs > 0,
            priority=checks.integer("priority", self.priority, -checks.INT32_MAX),
            format=_format(self.format),
            draft=team.reference("draft", self.draft),
            cascade=team.cascade_of(self.cascade),
            specialists=team.specialists_of(self.specialists),
            preview=checks.flag("preview", self.preview),
        )
        for name in ("cache_salt", "user"):
            if not isinstance(value := getattr(self, name), str | None):
                raise checks.invalid(name, value, "a string")

    @property
    def partners(self) -> tuple[str, ...]:
        """The other models that it names."""
        drafts = () if self.draft in team.DRAFT_MODES else (self.draft,)
        small = self.cascade.small if self.cascade else ()
        return tuple(dict.fromkeys((*drafts, *small, *(one.model for one in self.specialists))))

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A copy with `changes`, of which those that are None change nothing."""
        names = [setting.name for setting in fields(self)]
        for name in changes:
            if name not in names:
                raise SettingsError(f"There is no setting {name!r}. Use: {', '.join(names)}.")
        return replace(self, **{k: v for k, v in changes.items() if v is not None})


def json_schema(name: str, value: object) -> dict[str, Any]:
    """A copy of a schema that is within the limits, from a mapping or a pydantic model."""
    if callable(export := getattr(value, "model_json_schema", None)):
        value = export()
    if not isinstance(value, Mapping):
        raise checks.invalid(name, value, "a JSON schema")
    too_large = SettingsError(f"{name} is longer than {MAX_SCHEMA_CHARS} characters. Shorten it.")
    level: list[Any] = [value]
    objects: list[Mapping[str, Any]] = []
    for _ in range(MAX_SCHEMA_DEPTH):
        objects += [item for item in level if isinstance(item, Mapping)]
        items = [item for v in level for item in (v.values() if isinstance(v, Mapping) else v)]
        if len(items) > MAX_SCHEMA_CHARS:
            raise too_large
        level = [item for item in items if isinstance(item, Mapping | list | tuple)]
    if level:
        raise SettingsError(f"{name} is nested over {MAX_SCHEMA_DEPTH} levels deep. Flatten it.")
    targets = {ref for item in objects if isinstance(ref := item.get("$ref"), str)}
    if len(objects) > MAX_SCHEMA_OBJECTS or len(targets) > MAX_SCHEMA_REFS:
        raise SettingsError(
            f"{name} has over {MAX_SCHEMA_OBJECTS} objects, or over {MAX_SCHEMA_REFS} different "
            "$refs. Simplify it."
        )
    schema: dict[str, Any] = json_value(value, name)
    if len(json.dumps(schema, ensure_ascii=False, separators=(",", ":"))) > MAX_SCHEMA_CHARS:
        raise too_large
    return schema


def _format(value: object) -> object:
    if value is None or value == "json":
        return value
    if isinstance(value, str):
        raise checks.invalid("format", value, '"json" or a JSON schema')
    return json_schema("format", value)


def _stop_strings(value: object) -> tuple[str, ...]:
    strings = (
        tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    )
    if not all(isinstance(string, str) and string for string in strings):
        raise checks.invalid("stop", value, "a string or a list of strings, none of them empty")
    if len(strings) > MAX_STOP_STRINGS or any(len(string) > MAX_STOP_CHARS for string in strings):
        raise SettingsError(
            f"stop takes up to {MAX_STOP_STRINGS} strings of up to {MAX_STOP_CHARS} characters. "
            "Give fewer, or shorter ones."
        )
    return strings


@concerning("logit_bias")
def _logit_bias(value: object) -> Mapping[int, float]:
    if not isinstance(value, Mapping):
        raise checks.invalid("logit_bias", value, "a mapping from token ids to numbers")
    biases = {}
    for key, bias in value.items():
        is_digits = isinstance(key, str) and key.isdecimal() and len(key) < 20  # as in JSON
        token = int(key) if is_digits else key
        biases[checks.integer("A token id in logit_bias", token, 0)] = (
            bias if bias == -math.inf else checks.number("A bias in logit_bias", bias, -1e9, 1e9)
        )
    return MappingProxyType(biases)
