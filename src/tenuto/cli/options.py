"""Options that several commands share. Their values are checked where they are used."""

from typing import Annotated

from typer import Option

from tenuto import options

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
    Option("--kernels", help="auto: Tenuto's where they apply. stock: only llama.cpp's."),
]
CacheType = Annotated[
    options.CacheType, Option("--cache-type", help="How the KV cache stores its numbers.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
