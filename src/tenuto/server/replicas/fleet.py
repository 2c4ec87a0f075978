"""Starts Ray or joins it, deploys the replicas, and calls them."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from tenuto import __version__
from tenuto.core.errors import EngineError, SettingsError
from tenuto.hardware.cpu import default_threads
from tenuto.server.config import Config

_MOST_IN_A_CLUSTER = 1000
_ANSWERS_EACH = 8  # with more than these at work on each replica, `auto` adds one
_SAVING_SECONDS = 120  # for a replica to put its answers on disk
_ASKING_SECONDS = 10


class Fleet:
    def __init__(self, config: Config, name: str) -> None:
        import ray

        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        cores = [node["Resources"].get("CPU", 0) for node in nodes if node["Alive"]]
        threads = config.options.threads or int(min(filter(None, cores), default=1))
        if config.replicas != "auto" and sum(n // threads for n in cores) < int(
            config.replicas or 1
        ):
            logging.getLogger("tenuto.server").warning("Waiting for the cluster to get more cores.")
        self._most = _MOST_IN_A_CLUSTER if config.ray_address else int(sum(cores) // threads)
        self._config = replace(
            config, api_key=None, options=replace(config.options, threads=threads)
        )
        self._name = name
        self.deploy(config.replicas or 1)

    def deploy(self, replicas: int | str) -> None:
        """Returns when so many are ready."""
        from ray import serve

        from tenuto.server.replicas.replica import Replica
        from tenuto.server.replicas.routing import Router

        limits = self._config.limits
        scaling = {"min_replicas": 1, "max_replicas": self._most}
        scaling["target_ongoing_requests"] = min(_ANSWERS_EACH, limits.parallel)
        count: dict[str, Any] = {"autoscaling_config": scaling} if replicas == "auto" else {}
        deployment = serve.deployment(
            Replica,
            **(count or {"num_replicas": replicas}),
            ray_actor_options={"num_cpus": self._config.options.threads},
            max_ongoing_requests=2 * (limits.parallel + limits.max_queue + limits.max_paused),
            request_router_config={"request_router_class": Router},
            graceful_shutdown_wait_loop_s=0.5,
            graceful_shutdown_timeout_s=_SAVING_SECONDS,
            health_check_period_s=2,
            max_constructor_retry_count=2,
            logging_config={"enable_access_log": False, "log_level": "WARNING"},
        )
        deployment._version = __version__  # or a new count would restart those that stay
        try:
            application = deployment.bind(self._config)
            self._handle = serve.run(application, name=self._name, route_prefix=None)
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            raise EngineError(f"The replicas did not start: {cause:.400}") from error

    def call(self, method: str, argument: object, replica: str | None) -> Any:
        """On that replica if it is there, and otherwise on one that has little to do."""
        handle = self._handle.options(
            method_name=method, session_id=replica or "", stream=method == "stream"
        )
        return handle.remote(argument)

    async def ask_all(
        self, method: str, *arguments: object, seconds: float = _ASKING_SECONDS, **keywords: object
    ) -> list[Any]:
        """What those say that answer, in no order."""
        try:
            asked = self._handle.broadcast(method, *arguments, **keywords)
            results = await asked.results_async(timeout_s=seconds, return_exceptions=True)
        except Exception:  # Ray has many kinds for "there is none"
            return []
        return [result for result in results if not isinstance(result, BaseException)]


@contextmanager
def running(config: Config, port: int) -> Iterator[Fleet]:
    """Ray reads its variables when it is imported, so nothing imports it before this."""
    if not find_spec("ray"):
        raise SettingsError('Replicas need Ray. In Tenuto\'s folder, run: pip install ".[ray]"')
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with ExitStack() as held:
        if config.ray_address:
            _join(config.ray_address)
        else:
            config = _start_here(config, held.enter_context(TemporaryDirectory(prefix="ray")))
        import ray
        from ray import serve

        held.callback(ray.shutdown)
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        serve.start(proxy_location="Disabled", logging_config={"log_level": "ERROR"})
        name = f"tenuto-{socket.gethostname()}-{port}"
        held.callback(serve.delete, name)
        yield Fleet(config, name)


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise SettingsError(
            f"Cannot join Ray at {address}: {error!s:.200}. "
            "Run this on a machine of the cluster, after `ray start` there."
        ) from error


def _start_here(config: Config, folder: str) -> Config:
    """Whoever reaches Ray's ports can run code, so they are on loopback and need a token. Its
    dashboard process is not started: even with reports off, that asks for clouds' metadata."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # which means loopback, on any system
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    os.environ |= {"RAY_enable_metrics_collection": "0", "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5"}
    import ray

    cores, is_auto = default_threads(), config.replicas == "auto"
    count = 2 if is_auto else int(config.replicas or 1)
    threads = config.options.threads or max(1, cores // count)
    if not (is_auto or config.options.memory_limit) and count * threads > cores:
        raise SettingsError(
            f"{count} replicas with {threads} threads each need more than these {cores} cores. "
            "Choose fewer, or give each its --memory-limit."
        )
    with patch.object(ray._private.node.Node, "start_api_server"):
        ray.init(
            "local",
            num_cpus=max(cores, threads) if is_auto else count * threads,
            num_gpus=0,
            object_store_memory=2**28,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=folder,
        )
    return replace(config, options=replace(config.options, threads=threads))
