"""How to generate with a model. Values are checked once, when they are set."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from types import MappingProxyType
from typing import Any, Self, TypedDict

from tenuto import checks
from tenuto.errors import SettingsError

MAX_TOP_LOGPROBS = 20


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
    cache_salt: str | None = None  # only generations with the same salt share cached tokens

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
        )
        if not isinstance(self.cache_salt, str | None):
            raise checks.invalid("cache_salt", self.cache_salt, "a string")

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A copy with `changes`, of which those that are None change nothing."""
        names = [setting.name for setting in fields(self)]
        for name in changes:
            if name not in names:
                raise SettingsError(f"There is no setting {name!r}. Use: {', '.join(names)}.")
        return replace(self, **{k: v for k, v in changes.items() if v is not None})


def _stop_strings(value: object) -> tuple[str, ...]:
    strings = (
        tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    )
    if not all(isinstance(string, str) and string for string in strings):
        raise checks.invalid("stop", value, "a string or a list of strings, none of them empty")
    return strings


def _logit_bias(value: object) -> Mapping[int, float]:
    if not isinstance(value, Mapping):
        raise checks.invalid("logit_bias", value, "a mapping from token ids to numbers")
    biases = {}
    for key, bias in value.items():
        token = (
            int(key) if isinstance(key, str) and key.isdecimal() else key
        )  # JSON's keys are text
        biases[checks.integer("A token id in logit_bias", token, 0)] = (
            bias if bias == -math.inf else checks.number("A bias in logit_bias", bias, -1e9, 1e9)
        )
    return MappingProxyType(biases)
