"""Offers this machine's GPUs, or else its processor and memory, through llama.cpp's RPC server."""

import ctypes
import socket
import threading
from contextlib import suppress
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_size_t, c_void_p
from typing import Any, NoReturn

import psutil

from tenuto.backend import devices, library
from tenuto.core.errors import EngineError, SettingsError
from tenuto.core.options import LoadOptions
from tenuto.hardware.cpu import default_threads, processor_name
from tenuto.hardware.device import Device
from tenuto.hardware.memory import MEMORY_SHARE, available_bytes

_GET_MEMORY = 2  # its place among the function pointers that a ggml device begins with
_GetMemory = CFUNCTYPE(None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))


class Worker:
    """Listens once it is made. ggml's server cannot be stopped, so it ends with the process."""

    def __init__(self, host: str, port: int, options: LoadOptions) -> None:
        devices.require_rpc()
        self.host, self.port = _free_address(host, port)
        self.devices = devices.devices(gpus=options.device != "cpu")
        handles = devices.connect(device.name for device in self.devices)[0]
        if not handles:
            self._memory = _Memory(options.memory_limit_bytes)
            self.devices = [Device("CPU", processor_name(), "rpc", *self._memory.total_and_free())]
            handles = [devices.cpu()]
        serve = library.function(
            "ggml_backend_rpc_start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p
        )
        endpoint, threads = f"{self.host}:{self.port}", options.threads or default_threads()
        offered = (c_void_p * len(handles))(*handles)
        arguments = (endpoint.encode(), None, threads, len(handles), offered)
        self._thread = threading.Thread(target=serve, args=arguments, daemon=True)
        self._thread.start()
        self._wait_until_listening()

    def wait(self) -> NoReturn:
        self._thread.join()
        raise self._stopped()

    def _wait_until_listening(self) -> None:
        host = "127.0.0.1" if self.host == "0.0.0.0" else self.host
        while self._thread.is_alive():
            with suppress(OSError), socket.create_connection((host, self.port), timeout=1):
                return
            self._thread.join(0.01)
        raise self._stopped()

    def _stopped(self) -> EngineError:
        return EngineError(f"The worker on {self.host}:{self.port} has stopped. Start it again.")


class _Memory:
    """Answers for ggml's CPU device, which calls all of the machine's memory free."""

    def __init__(self, limit_bytes: int | None) -> None:
        self._limit_bytes = limit_bytes or int(MEMORY_SHARE * available_bytes())
        self._idle_bytes = psutil.Process().memory_info().rss
        self._callback = _GetMemory(self._answer)
        functions = ctypes.cast(devices.cpu(), POINTER(c_void_p))
        functions[_GET_MEMORY] = ctypes.cast(self._callback, c_void_p)

    def total_and_free(self) -> tuple[int, int]:
        used_bytes = max(0, psutil.Process().memory_info().rss - self._idle_bytes)
        return self._limit_bytes, max(0, min(self._limit_bytes - used_bytes, available_bytes()))

    def _answer(self, _: object, free: Any, total: Any) -> None:
        total[0], free[0] = self.total_and_free()


def _free_address(host: str, port: int) -> tuple[str, int]:
    """ggml takes only IPv4 numbers, cannot choose a port, and does not say why it failed."""
    try:
        with socket.create_server((host, port)) as trial:
            number, port = trial.getsockname()
            return number, port
    except (OSError, TypeError, ValueError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0].lower()
        raise SettingsError(
            f"Cannot listen on {host}:{port}: {reason}. "
            "Choose another --port, or a --host that is an IPv4 address of this machine."
        ) from None
