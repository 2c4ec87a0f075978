"""How a server is set up. Flags come before Tenuto's variables, and those before Ollama's."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

from tenuto.core import checks
from tenuto.core.address import DEFAULT_PORT, configured_address, variable
from tenuto.core.errors import SettingsError
from tenuto.core.options import Limits, LoadOptions
from tenuto.server.durations import parse_duration

MAX_HEAD_BYTES = 2**20
MAX_BODY_BYTES = 8 * 2**20  # apart from its images
MAX_IMAGES_BYTES = 64 * 2**20  # of a body, in base64
MAX_MESSAGES = 4096
MAX_VALUES = 100_000  # in a request's JSON, apart from token ids
MAX_CHOICES = 64
MAX_TOKENIZE_CHARS = 2**20  # no context bounds this work, and it cannot be stopped
LOG_LEVELS = ("debug", "info", "warning", "error")

_T = TypeVar("_T")


@dataclass(frozen=True)
class Config:
    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT  # 0: any that is free
    api_key: str | None = field(default=None, repr=False)
    origins: tuple[str, ...] = ()  # of web pages that may call it, beside local ones; * is any text
    hosts: tuple[str, ...] = ()  # names that it may be called by, beside local ones
    options: LoadOptions = field(default_factory=LoadOptions)  # `memory_limit` is for all models
    limits: Limits = field(default_factory=Limits)
    max_models: int = 8
    keep_alive: float = 300
    heartbeat_seconds: float = 3  # httpx gives up after five
    stall_seconds: float = 120  # a step that takes longer is taken for a hang
    grace_seconds: float = 8  # for answers to end at a shutdown; Docker kills after ten
    preload: tuple[str, ...] = ()  # models that are loaded at the start, and kept
    replicas: int | str | None = None  # a number, or "auto"; None: this process has the models
    ray_address: str | None = None
    log_level: str = "info"
    log_format: str = "text"

    def __post_init__(self) -> None:
        checks.integer("port", self.port, 0, 65535)
        checks.integer("max_models", self.max_models, 1)
        checks.number("grace", self.grace_seconds, 0, 86400)
        if self.replicas not in (None, "auto"):
            checks.integer("--replicas", self.replicas, 1, 1000)
        if self.ray_address and self.replicas is None:
            raise SettingsError("--ray-address needs --replicas, a number or auto.")
        if self.log_level not in LOG_LEVELS:
            raise checks.invalid("--log-level", self.log_level, "debug, info, warning or error")
        if self.log_format not in ("text", "json"):
            raise checks.invalid("--log-format", self.log_format, "text or json")
        if self.api_key is not None and not self.api_key.strip():
            raise SettingsError("The API key is empty. Give one, or leave it out to ask for none.")

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Self:
        def count(name: str) -> int | None:
            text = variable(name, environment) or "0"  # to Ollama, 0 is "as you see fit"
            if not (text.isascii() and text.isdecimal()):
                raise checks.invalid(f"TENUTO_{name} or OLLAMA_{name}", text, "a whole number")
            return int(text) or None

        def names(name: str) -> tuple[str, ...]:
            return tuple((variable(name, environment) or "").replace(",", " ").split())

        address, kept = configured_address(environment), variable("KEEP_ALIVE", environment)
        cache_type = variable("KV_CACHE_TYPE", environment)
        return changed(
            cls(address.host, address.port, environment.get("TENUTO_API_KEY") or None),
            origins=names("ORIGINS"),
            hosts=names("ALLOWED_HOSTS"),
            options=changed(
                LoadOptions(),
                context=count("CONTEXT_LENGTH"),
                cache_type=cache_type and cache_type.lower(),
            ),
            limits=changed(Limits(), parallel=count("NUM_PARALLEL"), max_queue=count("MAX_QUEUE")),
            max_models=count("MAX_LOADED_MODELS"),
            keep_alive=parse_duration(kept, "OLLAMA_KEEP_ALIVE") if kept else None,
            preload=tuple(environment.get("TENUTO_PRELOAD", "").replace(",", " ").split()),
            log_level=environment.get("TENUTO_LOG_LEVEL", "").strip().lower() or None,
            log_format=environment.get("TENUTO_LOG_FORMAT", "").strip().lower() or None,
        )


def changed(settings: _T, **changes: object) -> _T:
    """A copy of a dataclass with those of `changes` that are not None."""
    given = {name: value for name, value in changes.items() if value is not None}
    return replace(settings, **given)  # type: ignore[type-var]
