"""What ggml can compute on besides the CPU: this machine's GPUs, and workers."""

import os
import threading
from collections.abc import Iterable, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache

from tenuto.backend import library
from tenuto.backend.relay import Relay
from tenuto.core import forks
from tenuto.core.errors import EngineError, SettingsError
from tenuto.hardware.device import Device

_CPU, _GPU, _INTEGRATED_GPU = 0, 1, 2  # enum ggml_backend_dev_type

_count = library.function("ggml_backend_dev_count", c_size_t)
_get = library.function("ggml_backend_dev_get", c_void_p, c_size_t)
_type = library.function("ggml_backend_dev_type", c_int, c_void_p)
_name = library.function("ggml_backend_dev_name", c_char_p, c_void_p)
_description = library.function("ggml_backend_dev_description", c_char_p, c_void_p)
_back_end = library.function("ggml_backend_dev_backend_reg", c_void_p, c_void_p)
_memory = library.function("ggml_backend_dev_memory", None, c_void_p, *[POINTER(c_size_t)] * 2)
_offered_count = library.function("ggml_backend_reg_dev_count", c_size_t, c_void_p)
_offered = library.function("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)

_relays: dict[str, Relay] = {}
_replacing = threading.Lock()
forks.around(_replacing.acquire, _replacing.release)
forks.in_child(_relays.clear)  # their threads stay with the parent


def devices(rpc: Sequence[str] = (), *, gpus: bool = True) -> list[Device]:
    """The workers' devices, and then the GPUs. Raises if a worker cannot be used.

    Asking a GPU for its memory starts its driver in this process, which takes some of it.
    """
    found = [device for address in rpc for device in _worker_devices(address)]
    gpus = gpus and os.environ.get("TENUTO_DEVICE") != "cpu"
    for name, handle in local_gpus().items() if gpus else ():
        description = _description(handle).decode(errors="replace")
        found.append(Device(name, description, "gpu", *_total_and_free(handle)))
    return found


@cache
def local_gpus() -> dict[str, int]:
    """Their handles. An integrated one counts only if there is no other, and so does a second
    back end, which would list the same cards again."""
    every = [_get(index) for index in range(_count())]
    found = [h for h in every if _type(h) == _GPU] or [
        h for h in every if _type(h) == _INTEGRATED_GPU
    ]
    return {_name(h).decode(): h for h in found if _back_end(h) == _back_end(found[0])}


def cpu() -> int:
    return int(library.function("ggml_backend_dev_by_type", c_void_p, c_int)(_CPU))


def connect(names: Iterable[str]) -> tuple[list[int], list[Relay]]:
    """The handles of these devices, and the relays to those that are workers'."""
    handles, relays = [], []
    for name in names:
        handle = local_gpus().get(name)
        if ":" in name:
            relays.append(relay := _relay(name.partition("/")[0]))
            handle = _worker_handles(relay).get(name)
        if not handle:
            raise EngineError(f"The device {name} is gone. Load the model anew.")
        handles.append(handle)
    return handles, relays


def is_held(name: str) -> bool:
    """Whether this process has a model on that worker, which then serves no other process."""
    relay = _relays.get(name.partition("/")[0])
    return bool(relay and relay.users and not relay.failure)


def wait_for(handle: int) -> None:
    """A worker answers in order, so any question waits for what it was told to compute."""
    _total_and_free(handle)


def require_rpc() -> None:
    if not library.address("ggml_backend_rpc_add_server"):
        raise SettingsError(
            "This llama.cpp was built without workers. Build it again, on each machine: "
            f"{build_command()}"
        )


def build_command(*flags: str) -> str:
    """How to rebuild llama.cpp with more CMake flags."""
    return (
        f"CMAKE_ARGS='{' '.join([*flags, '-DGGML_RPC=ON'])}' pip install --force-reinstall "
        f"--no-cache-dir --no-deps llama-cpp-python=={library.PINNED_VERSION}"
    )


def _relay(address: str) -> Relay:
    """A model that has lost its worker keeps the failed relay. Later ones get a new one."""
    require_rpc()
    with _replacing:
        if address not in _relays or _relays[address].failure:
            _relays[address] = Relay(address)
        return _relays[address]


def _worker_handles(relay: Relay) -> dict[str, int]:
    add_server = library.function("ggml_backend_rpc_add_server", c_void_p, c_char_p)
    server = add_server(relay.endpoint.encode())
    relay.check()
    handles = [_offered(server, index) for index in range(_offered_count(server) if server else 0)]
    return {f"{relay.address}{f'/{i}' * (len(handles) > 1)}": h for i, h in enumerate(handles)}


def _worker_devices(address: str) -> list[Device]:
    was_held, relay = is_held(address), _relay(address)
    handles = _worker_handles(relay).items()
    found = [Device(name, "worker", "rpc", *_total_and_free(handle)) for name, handle in handles]
    if relay.failure and was_held:  # that connection is lost, but the worker may be back
        return _worker_devices(address)
    relay.check()
    return found


def _total_and_free(handle: int) -> tuple[int, int]:
    free, total = c_size_t(), c_size_t()
    _memory(handle, byref(free), byref(total))
    return total.value, free.value
