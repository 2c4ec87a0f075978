"""Options that several commands share. Their values are checked where they are used."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

from typer import Argument, Option

from tenuto.core import options

Model = Annotated[
    str,
    Argument(metavar="MODEL", help="A name such as smollm2:360m, a repository, file, URL or team."),
]
Prompt = Annotated[
    list[str] | None, Argument(metavar="PROMPT", help="Piped input is put before it.")
]
System = Annotated[str | None, Option(metavar="TEXT", help="The system prompt.")]
Template = Annotated[
    str | None, Option(metavar="NAME|FILE", help="A chat template to use instead of the model's.")
]
Temperature = Annotated[float | None, Option(help="0 always picks the likeliest token.")]
Seed = Annotated[int | None, Option(help="The same seed gives the same answer.")]
MaxTokens = Annotated[int | None, Option(help="The longest answer, in tokens.")]
Draft = Annotated[
    str | None,
    Option(metavar="MODEL|ngram|auto|off", help="Who guesses ahead. It changes only the speed."),
]
ApiKey = Annotated[
    str | None,
    Option(metavar="KEY", help="The server's. Only the one at TENUTO_HOST gets TENUTO_API_KEY."),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]

Context = Annotated[
    int | None,
    Option(
        "--context",
        metavar="TOKENS",
        help="For one conversation. Default: the least of the model's own, 8192 and what fits.",
    ),
]
Threads = Annotated[
    int | None,
    Option("--threads", metavar="N", help="Default: the physical cores that this process may use."),
]
MemoryLimit = Annotated[
    str | None,
    Option(
        "--memory-limit", metavar="SIZE", help="Such as 4GB. Default: 80% of the available memory."
    ),
]
Kernels = Annotated[
    options.Kernels,
    Option("--kernels", help="exact: Tenuto's. stock: llama.cpp's. auto: the faster."),
]
CacheType = Annotated[
    options.CacheType, Option("--cache-type", help="How the KV cache stores its numbers.")
]
Device = Annotated[
    options.DeviceChoice, Option("--device", help="auto: use the GPUs, if any. cpu: do not.")
]
GpuLayers = Annotated[
    int | None,
    Option("--gpu-layers", metavar="N", help="Layers on GPUs and workers. Default: all that fit."),
]
CpuMoe = Annotated[bool, Option("--cpu-moe", help="Keep all experts on the CPU.")]
CpuMoeLayers = Annotated[
    int | None,
    Option("--n-cpu-moe", metavar="N", help="Keep the experts of the first N layers on the CPU."),
]
TensorSplit = Annotated[
    str | None,
    Option("--tensor-split", metavar="A,B", help="The devices' shares of layers, workers first."),
]
Rpc = Annotated[
    list[str] | None,
    Option("--rpc", metavar="HOST:PORT,..", help="Also use these machines: see `tenuto worker`."),
]
Numa = Annotated[
    options.Numa,
    Option("--numa", help="isolate: stay on one memory node. interleave: spread over all."),
]


def with_load_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's parameter `load_options: LoadOptions` by all the flags that make it."""
    flags = inspect.signature(_load_options).parameters

    @wraps(command)
    def with_flags(**arguments: Any) -> None:
        load_options = _load_options(**{name: arguments.pop(name) for name in flags})
        command(load_options=load_options, **arguments)

    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for own in inspect.signature(command).parameters.values()
        for parameter in (flags.values() if own.name == "load_options" else [own])
    ]
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags


def _load_options(
    context: Context = None,
    threads: Threads = None,
    memory_limit: MemoryLimit = None,
    kernels: Kernels = "auto",
    cache_type: CacheType = "f16",
    device: Device = "auto",
    gpu_layers: GpuLayers = None,
    cpu_moe: CpuMoe = False,
    n_cpu_moe: CpuMoeLayers = None,
    tensor_split: TensorSplit = None,
    rpc: Rpc = None,
    numa: Numa = "auto",
) -> options.LoadOptions:
    lists: dict[str, Any] = {"tensor_split": tensor_split, "rpc": ",".join(rpc or ())}
    return options.LoadOptions(
        context, threads, memory_limit, kernels, cache_type, device, gpu_layers,
        cpu_moe=cpu_moe or n_cpu_moe, numa=numa, **lists,
    )  # fmt: skip
