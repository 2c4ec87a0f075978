"""How to load a model, and how much it takes on. Values are checked once, when these are made."""

from dataclasses import dataclass
from typing import Literal, TypedDict, get_args

from tenuto import checks
from tenuto.units import parse_bytes

Kernels = Literal["auto", "stock"]
CacheType = Literal["f16", "q8_0", "q4_0"]

MAX_PARALLEL = 256  # libllama's limit
MAX_THREADS = 512  # ggml's limit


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
            checks.store(self, context=checks.integer("context", self.context, 2))
        if self.threads is not None:
            checks.store(self, threads=checks.integer("threads", self.threads, 1, MAX_THREADS))
        if self.memory_limit is not None and not self.memory_limit_bytes:
            raise checks.invalid("memory_limit", self.memory_limit, "a size such as 4GB or 512MiB")
        checks.choice("kernels", self.kernels, get_args(Kernels))
        checks.choice("cache_type", self.cache_type, get_args(CacheType))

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
        checks.integer("parallel", self.parallel, 1, MAX_PARALLEL)
        checks.integer("max_queue", self.max_queue, 0)
        checks.integer("max_paused", self.max_paused, 1)
        checks.number("pause_memory_seconds", self.pause_memory_seconds, 0, 1e9)
        if parse_bytes(str(self.pause_disk_limit)) is None:
            raise checks.invalid("pause_disk_limit", self.pause_disk_limit, "a size such as 10GB")

    @property
    def pause_disk_bytes(self) -> int:
        return parse_bytes(str(self.pause_disk_limit)) or 0
