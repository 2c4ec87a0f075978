"""How to load a model and how to generate with it. Values are checked once, when these are made."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from types import MappingProxyType
from typing import Any, Literal, Self, TypedDict, get_args

from tenuto.errors import SettingsError
from tenuto.units import parse_bytes

Kernels = Literal["auto", "stock"]
CacheType = Literal["f16", "q8_0", "q4_0"]

MAX_TOP_LOGPROBS = 20
MAX_PARALLEL = 256  # libllama's limit
MAX_THREADS = 512  # ggml's limit
_INT32_MAX = 2**31 - 1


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
        _store(
            self,
            temperature=_number("temperature", self.temperature, 0, 100),
            top_k=max(0, _integer("top_k", self.top_k, -1)),
            top_p=_number("top_p", self.top_p, 0, 1),
            min_p=_number("min_p", self.min_p, 0, 1),
            repeat_penalty=_number("repeat_penalty", self.repeat_penalty, 0.01, 100),
            repeat_last_n=_integer("repeat_last_n", self.repeat_last_n, -1),
            presence_penalty=_number("presence_penalty", self.presence_penalty, -100, 100),
            frequency_penalty=_number("frequency_penalty", self.frequency_penalty, -100, 100),
            logit_bias=_logit_bias(self.logit_bias),
            seed=_unless_unset("seed", self.seed, 2**64 - 1),
            stop=_stop_strings(self.stop),
            max_tokens=_unless_unset("max_tokens", self.max_tokens, _INT32_MAX),
            ignore_eos=_flag("ignore_eos", self.ignore_eos),
            top_logprobs=_integer("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS),
            logprobs=_flag("logprobs", self.logprobs) or self.top_logprobs > 0,
            priority=_integer("priority", self.priority, -_INT32_MAX),
        )
        if not isinstance(self.cache_salt, str | None):
            raise _invalid("cache_salt", self.cache_salt, "a string")

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A copy with `changes`, of which those that are None change nothing."""
        names = [setting.name for setting in fields(self)]
        for name in changes:
            if name not in names:
                raise SettingsError(f"There is no setting {name!r}. Use: {', '.join(names)}.")
        return replace(self, **{k: v for k, v in changes.items() if v is not None})


@dataclass(frozen=True)
class LoadOptions:
    """How to load a model. What is None is worked out from the model and the machine."""

    context: int | None = None
    threads: int | None = None
    memory_limit: int | str | None = None  # bytes, or text such as "4GB"
    kernels: Kernels = "auto"
    cache_type: CacheType = "f16"

    def __post_init__(self) -> None:
        if self.context is not None:
            _store(self, context=_integer("context", self.context, 2))
        if self.threads is not None:
            _store(self, threads=_integer("threads", self.threads, 1, MAX_THREADS))
        if self.memory_limit is not None and not self.memory_limit_bytes:
            raise _invalid("memory_limit", self.memory_limit, "a size such as 4GB or 512MiB")
        _choice("kernels", self.kernels, get_args(Kernels))
        _choice("cache_type", self.cache_type, get_args(CacheType))

    @property
    def memory_limit_bytes(self) -> int | None:
        return parse_bytes(str(self.memory_limit))


class LimitsChanges(TypedDict, total=False):
    """The fields of `Limits` as keyword arguments."""

    parallel: int
    max_queue: int
    max_paused: int
    pause_memory_seconds: float
    pause_disk_limit: int | str


@dataclass(frozen=True)
class Limits:
    """How much a loaded model takes on."""

    parallel: int = 64  # conversations with KV cells, if memory allows
    max_queue: int = 512  # generations that wait beyond those
    max_paused: int = 256
    pause_memory_seconds: float = 300  # after which a paused generation moves to disk
    pause_disk_limit: int | str = "10GB"  # for the caches of all paused generations

    def __post_init__(self) -> None:
        _integer("parallel", self.parallel, 1, MAX_PARALLEL)
        _integer("max_queue", self.max_queue, 0)
        _integer("max_paused", self.max_paused, 1)
        _number("pause_memory_seconds", self.pause_memory_seconds, 0, 1e9)
        if parse_bytes(str(self.pause_disk_limit)) is None:
            raise _invalid("pause_disk_limit", self.pause_disk_limit, "a size such as 10GB")

    @property
    def pause_disk_bytes(self) -> int:
        return parse_bytes(str(self.pause_disk_limit)) or 0


def _store(frozen: object, **values: object) -> None:
    for name, value in values.items():
        object.__setattr__(frozen, name, value)


def _invalid(name: str, value: object, wanted: str) -> SettingsError:
    return SettingsError(f"{name} must be {wanted}, not {value!r:.80}.")


def _number(name: str, value: Any, low: float, high: float) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):
        raise _invalid(name, value, f"a number from {low:g} to {high:g}")
    return float(value)


def _integer(name: str, value: Any, low: int, high: int = _INT32_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise _invalid(name, value, f"a whole number from {low} to {high}")
    return int(value)


def _unless_unset(name: str, value: Any, high: int) -> int | None:
    return None if value is None or value == -1 else _integer(name, value, 0, high)


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise _invalid(name, value, "true or false")
    return value


def _choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise _invalid(name, value, f"one of {', '.join(choices)}")


def _stop_strings(value: object) -> tuple[str, ...]:
    strings = (
        tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    )
    if not all(isinstance(string, str) and string for string in strings):
        raise _invalid("stop", value, "a string or a list of strings, none of them empty")
    return strings


def _logit_bias(value: object) -> Mapping[int, float]:
    if not isinstance(value, Mapping):
        raise _invalid("logit_bias", value, "a mapping from token ids to numbers")
    biases = {}
    for key, bias in value.items():
        token = (
            int(key) if isinstance(key, str) and key.isdecimal() else key
        )  # JSON's keys are text
        biases[_integer("A token id in logit_bias", token, 0)] = (
            bias if bias == -math.inf else _number("A bias in logit_bias", bias, -1e9, 1e9)
        )
    return MappingProxyType(biases)
