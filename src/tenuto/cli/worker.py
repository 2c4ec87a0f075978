"""`tenuto worker`."""

import signal
import sys
from typing import Annotated

from typer import BadParameter

from tenuto.cli.options import option, with_load_options
from tenuto.core.options import WORKER_PORT, LoadOptions
from tenuto.core.units import format_bytes

Host = Annotated[
    str, option("ADDRESS", "To be reached by others, an address on a trusted network.")
]
Port = Annotated[int, option("N", "0 chooses a free one.", min=0, max=2**16 - 1)]


@with_load_options.only("threads", "memory_limit", "device")
def command(
    host: Host = "127.0.0.1", port: Port = WORKER_PORT, *, load_options: LoadOptions
) -> None:
    """Offer this machine's GPUs, or else its processor and memory, to another's --rpc."""
    from tenuto.backend.worker import Worker

    if not host:  # as from an unset variable; a socket would take it for every address
        raise BadParameter("It is empty.", param_hint="--host")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # at once, even inside a step: nothing is lost
    serving = Worker(host, port, load_options)
    if not serving.host.startswith("127."):
        print(
            "Warning: a worker has no password and no encryption. Whoever can reach it can run "
            "code on this machine, so use it only on a network that you trust.",
            file=sys.stderr,
        )
    for offered in serving.devices:
        free = format_bytes(offered.free_bytes)
        print(f"Offering {offered.name} ({offered.description}, {free} free)", file=sys.stderr)
    print(f"Listening on {serving.host}:{serving.port}", flush=True)
    serving.wait()
