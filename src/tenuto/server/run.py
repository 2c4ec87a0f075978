"""Listens, serves, and shuts down."""

import asyncio
import errno
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

import httpx
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from tenuto.core.address import Address
from tenuto.core.errors import SettingsError
from tenuto.server.app import create_app
from tenuto.server.config import MAX_HEAD_BYTES, Config
from tenuto.server.errors import log
from tenuto.server.service import Service
from tenuto.store import Store
from tenuto.text.sandbox import SANDBOX

_NOT_HTTP = f"Send plain HTTP/1.1, with at most {MAX_HEAD_BYTES // 2**20} MiB of headers."


class _Http(H11Protocol):
    """uvicorn's other parser, httptools, drops the body of a request that offers an upgrade."""

    def _should_upgrade(self) -> bool:
        """Java's client offers HTTP/2 with each request, and uvicorn would warn of each."""
        return False

    def send_400_response(self, msg: str) -> None:
        client, _ = self.client or ("-", 0)
        log.info("- %s 400: it sent no valid HTTP/1, or headers that are too large", client)
        super().send_400_response(_NOT_HTTP)


class Server(uvicorn.Server):
    """It has its port from the start. `serve_forever` ends at a signal, or at `should_exit`."""

    def __init__(self, config: Config) -> None:
        for name in config.preload:
            if not Store(names_only=True).find(name):
                raise SettingsError(f"Cannot preload {name}. First run `tenuto pull {name}`.")
        self._failure: BaseException | None = None
        self._listener = _listen(config)
        self.address = Address(config.host, self._listener.getsockname()[1])
        with ExitStack() as owned:
            owned.enter_context(self._listener)
            self.service = _service(config, self.address.port, owned)
            self._owned = owned.pop_all()
        settings = uvicorn.Config(
            create_app(self.service),
            http=_Http,
            h11_max_incomplete_event_size=MAX_HEAD_BYTES,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=300,  # clients reuse a connection for longer than uvicorn's 5 s
            timeout_graceful_shutdown=1,  # every answer has ended by then
        )
        super().__init__(settings)

    def serve_forever(self) -> None:
        SANDBOX.warm_up()
        log.info("Listening on %s", self.address.url)
        log.info("Chat at %s/ui", self.address.url)
        if not (self.address.is_loopback or self.service.config.api_key):
            log.warning("Anyone who can reach this port can use and delete models. See --api-key.")
        with self._owned:
            self.run([self._listener])
        if self._failure:
            raise self._failure

    async def main_loop(self) -> None:
        """A model that cannot be preloaded ends the server, so that its supervisor knows."""

        def check(task: "asyncio.Task[None]") -> None:
            if not task.cancelled() and task.exception():
                self._failure, self.should_exit = task.exception(), True

        (preloading := asyncio.create_task(self.service.preload())).add_done_callback(check)
        await super().main_loop()
        preloading.cancel()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own are SIGINT and SIGTERM. Closing the terminal sends SIGHUP."""
        with super().capture_signals(), ExitStack() as restore:
            if sys.platform != "win32" and threading.current_thread() is threading.main_thread():
                before = signal.getsignal(signal.SIGHUP)
                if before is not signal.SIG_IGN:  # as it is under nohup
                    signal.signal(signal.SIGHUP, self.handle_exit)
                    restore.callback(signal.signal, signal.SIGHUP, before)
            yield

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the grace period, but what is running still goes to disk."""
        self.force_exit, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("Shutting down. Answers that do not end soon are paused on disk.")
        await self.service.drain(lambda: self.force_exit)
        await super().shutdown(sockets)
        await self.service.residents.close()


def _service(config: Config, port: int, owned: ExitStack) -> Service:
    if config.replicas is None:
        return Service(config)
    from tenuto.server.replicas import fleet

    log.info("Starting the replicas")
    replicas = owned.enter_context(fleet.running(config, port))
    from tenuto.server.replicas.front import Front

    return Front(config, replicas)


def _listen(config: Config) -> socket.socket:
    address = Address(config.host, config.port)
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    # asyncio turns off Nagle's delay only where the protocol is named.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        if sys.platform != "win32":  # there it would share a port that is in use
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((config.host, config.port))
        listener.listen(2048)
    except (OSError, UnicodeError, TypeError) as error:
        listener.close()
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SettingsError(f"{_holder(address)}, or choose another --port.") from error
        raise SettingsError(
            f"Cannot listen on {config.host}, port {config.port}: {error}. Check --host and --port."
        ) from error
    return listener


def _holder(address: Address) -> str:
    with suppress(httpx.HTTPError), httpx.Client(trust_env=False, timeout=1) as client:
        reply = client.get(address.url)
        if "x-tenuto-version" in reply.headers:
            return f"Tenuto is already serving on port {address.port}. Use that one"
        if reply.text == "Ollama is running":
            return f"Ollama holds port {address.port}. Quit it (or: sudo systemctl stop ollama)"
    return f"Another program holds port {address.port}. Stop it"
