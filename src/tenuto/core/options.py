"""How to load a model, and its limits on requests. Values are checked once, when these are made."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, get_args

from tenuto.core import checks
from tenuto.core.units import parse_bytes

Kernels = Literal["auto", "exact", "stock"]
CacheType = Literal["f16", "q8_0", "q4_0"]
DeviceChoice = Literal["auto", "cpu"]
Numa = Literal["auto", "off", "isolate", "interleave"]

MAX_PARALLEL = 256  # libllama's limit
MAX_THREADS = 512  # ggml's limit
MAX_DEVICES = 15  # ggml's limit, less the CPU
WORKER_PORT = 50052  # as llama.cpp's own

_PROMPT_CACHE = "10GB"
_WORKER = re.compile(r"([A-Za-z0-9_][A-Za-z0-9_.-]{0,252})(?::([0-9]{1,5}))?")


class LoadChanges(TypedDict, total=False):
    """The fields of `LoadOptions` as keyword arguments."""

    context: int | None
    threads: int | None
    memory_limit: int | str | None
    kernels: Kernels
    cache_type: CacheType
    device: DeviceChoice
    gpu_layers: int | None
    cpu_moe: bool | int | None
    tensor_split: Sequence[float] | None
    rpc: Sequence[str]
    numa: Numa
    prompt_cache: int | str | bool | None


@dataclass(frozen=True)
class LoadOptions:
    """How to load a model. What is None is worked out from the model and the machine."""

    context: int | None = None
    threads: int | None = None
    memory_limit: int | str | None = None  # bytes, or text such as "4GB"
    kernels: Kernels = "auto"  # ours if they can run it; "exact" fails if they cannot
    cache_type: CacheType = "f16"
    device: DeviceChoice = "auto"  # "cpu" leaves this machine's GPUs alone
    gpu_layers: int | None = None  # on GPUs and workers; the output counts as the last
    cpu_moe: bool | int | None = None  # experts stay on the CPU: all, or those of the first layers
    tensor_split: Sequence[float] | None = None  # the devices' shares of the layers, workers first
    rpc: Sequence[str] = ()  # workers, as HOST:PORT
    numa: Numa = "auto"
    prompt_cache: int | str | bool | None = None  # its size on disk, or "off"

    def __post_init__(self) -> None:
        if self.context is not None:
            checks.store(self, context=checks.integer("context", self.context, 2))
        if self.threads is not None:
            checks.store(self, threads=checks.integer("threads", self.threads, 1, MAX_THREADS))
        if self.memory_limit is not None and not self.memory_limit_bytes:
            raise checks.invalid("memory_limit", self.memory_limit, "a size such as 4GB or 512MiB")
        checks.choice("kernels", self.kernels, get_args(Kernels))
        checks.choice("cache_type", self.cache_type, get_args(CacheType))
        checks.choice("numa", self.numa, get_args(Numa))
        self._check_devices()
        _cache_bytes(self.prompt_cache)

    def _check_devices(self) -> None:
        checks.choice("device", self.device, get_args(DeviceChoice))
        if self.gpu_layers is not None:
            checks.store(self, gpu_layers=checks.integer("gpu_layers", self.gpu_layers, 0))
        if not (self.cpu_moe is None or isinstance(self.cpu_moe, bool)):
            checks.store(self, cpu_moe=checks.integer("cpu_moe", self.cpu_moe, 0))
        if self.tensor_split is not None:
            checks.store(self, tensor_split=_proportions(self.tensor_split))
        checks.store(self, rpc=_workers(self.rpc or ()))

    @property
    def memory_limit_bytes(self) -> int | None:
        return parse_bytes(str(self.memory_limit))

    def for_timing(self) -> dict[str, Any]:
        """The keywords of a load that is measured, and so must read every prompt."""
        return vars(self) | {"prompt_cache": "off"}

    @property
    def prompt_cache_bytes(self) -> int:
        """0 if it is off."""
        if self.prompt_cache is None:
            return _cache_bytes(os.environ.get("TENUTO_PROMPT_CACHE"), "TENUTO_PROMPT_CACHE")
        return _cache_bytes(self.prompt_cache)


def _cache_bytes(value: object, name: str = "prompt_cache") -> int:
    text = "" if value is None else str(value).strip().lower()
    text = _PROMPT_CACHE if text in ("", "true") else text
    if (size_bytes := 0 if text in ("off", "false", "none") else parse_bytes(text)) is None:
        raise checks.invalid(name, value, "a size such as 10GB, or off")
    return size_bytes


def _items(value: Any) -> list[Any]:
    """A list may also be written as on the command line, with commas."""
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else list(value)


def _proportions(value: object) -> tuple[float, ...]:
    try:
        numbers = tuple(float(item) for item in _items(value))
    except (TypeError, ValueError, OverflowError):
        numbers = ()
    if not (any(numbers) and all(0 <= number < 1e15 for number in numbers)):
        raise checks.invalid("tensor_split", value, "a share for each device, such as 3,1")
    return numbers


def _workers(value: object) -> tuple[str, ...]:
    try:
        matches = [_WORKER.fullmatch(item) for item in _items(value)]
    except TypeError:
        matches = [None]
    ports = [int(match[2] or WORKER_PORT) if match else 0 for match in matches]
    if not all(0 < port < 2**16 for port in ports):
        raise checks.invalid("rpc", value, "HOST:PORT for each worker, by name or IPv4 address")
    workers = tuple(f"{m[1]}:{port}" for m, port in zip(matches, ports, strict=True) if m)
    if not len(set(workers)) == len(workers) <= MAX_DEVICES:
        raise checks.invalid("rpc", value, f"at most {MAX_DEVICES} workers, each named once")
    return workers


class LimitsChanges(TypedDict, total=False):
    """The fields of `Limits` as keyword arguments."""

    parallel: int
    max_queue: int
    max_paused: int
    pause_memory_seconds: float
    pause_disk_limit: int | str


@dataclass(frozen=True)
class Limits:
    """How many generations a loaded model accepts, and what paused ones may use."""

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
