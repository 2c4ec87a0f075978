"""`tenuto launch`: a coding agent on a local model."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Annotated

from typer import Exit

from tenuto.api.display import Display
from tenuto.cli.agents import AGENTS, KEY_VARIABLE, Launch, Target
from tenuto.cli.options import ApiKey, Host, argument, option
from tenuto.core import checks
from tenuto.core.errors import SettingsError
from tenuto.core.events import Notice

_ENOUGH_CONTEXT = 32768  # an agent's own instructions take up to two thirds of that


def command(
    agent: Annotated[str, argument("AGENT", f"One of: {', '.join(AGENTS)}.")],
    words: Annotated[list[str] | None, argument("-- ARGUMENT", "Passed on to the agent.")] = None,
    model: Annotated[
        str | None, option("--model -m NAME", "Default: the one that is loaded, or the only one.")
    ] = None,
    only_print: Annotated[bool, option("--print", "Print the command, and run nothing.")] = False,
    host: Host = None,
    api_key: ApiKey = None,
) -> None:
    """Start a coding agent on a model here. Its own configuration is not changed."""
    from tenuto.api.remote.probe import running_server

    checks.choice("The agent", agent, tuple(AGENTS))
    if not (program := shutil.which(agent) or (only_print and agent)):
        package = AGENTS[agent](Target("", "", 0, "")).package
        raise SettingsError(f"{agent} is not installed. Run: npm install -g {package}")
    with nullcontext() if host or running_server() else _own_server():
        target = _target(model, host, api_key)
        launch = AGENTS[agent](target)
        if only_print:
            print(_shell_line(launch, [agent, *launch.flags, *(words or ())], target.key))
            return
        status = _run([program, *launch.flags, *(words or ())], launch.variables)
    raise Exit(status)


def _target(model: str | None, host: str | None, api_key: str | None) -> Target:
    """Pulls and loads the model, since only that tells its context."""
    from tenuto.api.remote.connection import Connection, authorization
    from tenuto.api.remote.model import RemoteModel, obvious_model

    connection = Connection.to_tenuto(host, api_key)
    name = model or obvious_model(connection, example="--model {}")
    with Display(enabled=True) as display, RemoteModel(connection, name, display) as loaded:
        if loaded.context < _ENOUGH_CONTEXT:
            little = f"{name} has a context of {loaded.context} tokens, which an agent soon fills."
            display(Notice(f"{little} Choose a model that has {_ENOUGH_CONTEXT} or more."))
    header = authorization(connection.address, api_key).get("Authorization", "")
    return Target(connection.url, name, loaded.context, header.removeprefix("Bearer ") or "none")


def _shell_line(launch: Launch, words: list[str], key: str) -> str:
    """A key is not printed."""
    secret = None if key == "none" else key
    variables = [
        f'{name}="${KEY_VARIABLE}"' if value == secret else f"{name}={shlex.quote(value)}"
        for name, value in launch.variables.items()
    ]
    return " ".join([*variables, shlex.join(words)])


def _run(words: list[str], variables: dict[str, str]) -> int:
    """Ctrl-C is the agent's to answer."""
    with subprocess.Popen(words, env=os.environ | variables) as process:
        before = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            status = process.wait()
        finally:
            signal.signal(signal.SIGINT, before)
    return status if status >= 0 else 128 - status


@contextmanager
def _own_server() -> Iterator[None]:
    """For as long as the block lasts. It has no terminal, which belongs to the agent."""
    from tenuto.api.remote.probe import running_server

    words = [sys.executable, "-m", "tenuto", "serve", "--keep-alive=-1"]
    nowhere = subprocess.DEVNULL
    endings = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    with subprocess.Popen(words, stdin=nowhere, stderr=nowhere, start_new_session=True) as server:
        handlers = {one: signal.signal(one, lambda n, _: sys.exit(128 + n)) for one in endings}
        try:
            while not running_server():
                if server.poll() is not None:
                    raise SettingsError("No server could be started. `tenuto serve` says why.")
                time.sleep(0.1)
            yield
        finally:
            server.terminate()
            for one, handler in handlers.items():
                signal.signal(one, handler)
