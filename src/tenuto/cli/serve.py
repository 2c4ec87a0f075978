"""`tenuto serve`: Ollama's, OpenAI's and Anthropic's APIs."""

import gc
from types import SimpleNamespace

from tenuto.cli.options import OptionGroup, row, with_load_options
from tenuto.core.address import parse_address
from tenuto.core.options import LoadOptions

_FLAGS = (
    row("--host ADDRESS", str, "Default: 127.0.0.1, which is this machine alone."),
    row("--port", int, "Default: 11434, as Ollama. 0: any that is free."),
    row("--api-key KEY", str, "Clients must send it. Safer in TENUTO_API_KEY."),
    row("--parallel", int, "Conversations at once on each model. Default: 64."),
    row("--max-queue", int, "Requests that may wait beyond those. Default: 512."),
    row("--max-models", int, "In memory at once, if they fit. Default: 8."),
    row("--keep-alive TIME", str, "An idle model stays so long. Default: 5m. -1: for ever."),
    row("--allow-origin URL", list[str], "Web pages that may call it. May hold * and repeat."),
    row("--allow-host NAME", list[str], "A name that it is called by, as behind a proxy."),
    row("--grace SECONDS", float, "At a shutdown, answers go to disk after so long. Default: 8."),
    row("--preload MODEL", list[str], "Load it at the start, and keep it. May be repeated."),
    row("--replicas N", str, "Serve from so many processes, or auto. Needs the extra `ray`."),
    row("--ray-address ADDRESS", str, "Put the replicas on this Ray cluster, not on this machine."),
    row("--log-level LEVEL", str, "debug, info (the default), warning or error."),
    row("--log-format FORMAT", str, "text (the default) or json."),
)


@with_load_options
@OptionGroup("flags", SimpleNamespace, _FLAGS)
def command(load_options: LoadOptions, flags: SimpleNamespace) -> None:
    """Serve Ollama's, OpenAI's and Anthropic's APIs. --memory-limit is for all models together."""
    from tenuto.hardware import heap
    from tenuto.server.config import Config, changed
    from tenuto.server.durations import parse_duration
    from tenuto.server.logs import start_logging
    from tenuto.server.run import Server

    config, kept = Config.from_environment(), flags.keep_alive
    address = parse_address(flags.host or config.host, config.port)
    defaults = vars(LoadOptions())
    given = {name: value for name, value in vars(load_options).items() if value != defaults[name]}
    config = changed(
        config,
        host=address.host,
        port=address.port if flags.port is None else flags.port,
        api_key=flags.api_key,
        origins=(*config.origins, *(flags.allow_origin or ())),
        hosts=(*config.hosts, *(flags.allow_host or ())),
        options=changed(config.options, **given),
        limits=changed(config.limits, parallel=flags.parallel, max_queue=flags.max_queue),
        max_models=flags.max_models,
        keep_alive=None if kept is None else parse_duration(kept, "--keep-alive"),
        grace_seconds=flags.grace,
        preload=flags.preload and tuple(flags.preload),
        replicas=int(count) if (count := flags.replicas) and count.isdecimal() else count,
        ray_address=flags.ray_address,
        log_level=flags.log_level and flags.log_level.lower(),
        log_format=flags.log_format and flags.log_format.lower(),
    )
    heap.limit_retention()
    gc.set_threshold(2000)  # as in Python 3.13: `main`'s would leave garbage for many minutes
    start_logging(config)
    Server(config).serve_forever()
