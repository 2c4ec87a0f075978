"""`tenuto serve`: Ollama's and OpenAI's APIs."""

import gc
import logging
from dataclasses import fields
from typing import Annotated

from typer import Option

from tenuto.cli.options import with_load_options
from tenuto.core.options import LoadOptions

Host = Annotated[
    str | None, Option(metavar="ADDRESS", help="Default: 127.0.0.1, which is this machine alone.")
]
Port = Annotated[int | None, Option(help="Default: 11434, as Ollama. 0: any that is free.")]
ApiKey = Annotated[
    str | None, Option(metavar="KEY", help="Clients must send it. Safer in TENUTO_API_KEY.")
]
Parallel = Annotated[int | None, Option(help="Conversations at once on each model. Default: 64.")]
MaxQueue = Annotated[int | None, Option(help="Requests that may wait beyond those. Default: 512.")]
MaxModels = Annotated[int | None, Option(help="In memory at once, if they fit. Default: 8.")]
KeepAlive = Annotated[
    str | None,
    Option(metavar="TIME", help="An idle model stays so long. Default: 5m. -1: for ever."),
]
Origins = Annotated[
    list[str] | None,
    Option(
        "--allow-origin", metavar="URL", help="Web pages that may call it. May hold * and repeat."
    ),
]
Hosts = Annotated[
    list[str] | None,
    Option("--allow-host", metavar="NAME", help="A name that it is called by, as behind a proxy."),
]
Grace = Annotated[
    float | None,
    Option(metavar="SECONDS", help="At a shutdown, answers go to disk after so long. Default: 8."),
]


@with_load_options
def serve(
    load_options: LoadOptions,
    host: Host = None,
    port: Port = None,
    api_key: ApiKey = None,
    parallel: Parallel = None,
    max_queue: MaxQueue = None,
    max_models: MaxModels = None,
    keep_alive: KeepAlive = None,
    origins: Origins = None,
    hosts: Hosts = None,
    grace: Grace = None,
) -> None:
    """Serve Ollama's and OpenAI's APIs. --memory-limit is for all models together."""
    from tenuto.core.address import parse_address
    from tenuto.hardware import heap
    from tenuto.server.config import Config, changed
    from tenuto.server.durations import parse_duration
    from tenuto.server.run import Server

    config = Config.from_environment()
    address = parse_address(host or config.host, config.port)
    flags = {f.name: getattr(load_options, f.name) for f in fields(load_options)}
    given = {name: value for name, value in flags.items() if value != getattr(LoadOptions(), name)}
    config = changed(
        config,
        host=address.host,
        port=address.port if port is None else port,
        api_key=api_key,
        origins=(*config.origins, *(origins or ())),
        hosts=(*config.hosts, *(hosts or ())),
        options=changed(config.options, **given),
        limits=changed(config.limits, parallel=parallel, max_queue=max_queue),
        max_models=max_models,
        keep_alive=None if keep_alive is None else parse_duration(keep_alive, "--keep-alive"),
        grace_seconds=grace,
    )
    heap.keep_little()
    gc.set_threshold(2000)  # as in Python 3.13: with the start's, garbage lies for many minutes
    server = Server(config)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for name in ("tenuto.server", "tenuto.paused"):
        logging.getLogger(name).setLevel(logging.INFO)
    server.serve_forever()
