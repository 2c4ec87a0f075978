"""Stands between ggml's RPC client and a worker, since that client ends the process when its
connection breaks.

    request   command (1 byte) | size (8) | data
    response  size (8) | data                       only to the commands in `_ANSWERS`

Once the worker is lost, the relay answers in its place, with zeros. ggml's calls then return, and
its memory can be freed. Whoever made such a call must `check` before using the result.
"""

import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO
from weakref import WeakSet

from tenuto.core.errors import EngineError

GREETING_SECONDS = 10.0
_SILENCE_SECONDS = 60  # after which a machine that acknowledges nothing is lost
_CHUNK_BYTES = 2**20

_REQUEST, _SIZE = struct.Struct("<BQ"), struct.Struct("<Q")
_TENSOR_BYTES = 296
_VERSION = bytes([10, 0])
_NO_RDMA = bytes(24)  # with it, the two ends would go around the relay
_GET_TENSOR, _HELLO, _GET_TENSOR_2D = 8, 14, 19
_ANSWERS = {  # enum rpc_cmd in ggml-rpc.cpp, and an answer that the client survives
    0: bytes(16),  # ALLOC_BUFFER: it failed
    1: _SIZE.pack(64),  # GET_ALIGNMENT
    2: _SIZE.pack(2**62),  # GET_MAX_SIZE
    3: _SIZE.pack(2**20),  # BUFFER_GET_BASE: anything but null
    7: b"\1",  # SET_TENSOR_HASH: no need to send it
    9: b"\1",  # COPY_TENSOR: done
    11: bytes(16),  # GET_DEVICE_MEMORY
    13: bytes(8),  # GET_ALLOC_SIZE: no more than usual
    15: bytes(4),  # DEVICE_COUNT
    _HELLO: _VERSION + bytes(2) + _NO_RDMA,
}


class Relay:
    """Lasts as long as the process: ggml remembers an endpoint for ever, so none is used twice."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.users = WeakSet[object]()  # of the worker's memory
        self.failure = ""
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._run, name="tenuto-relay", daemon=True).start()

    def check(self) -> None:
        if self.failure:
            raise EngineError(self.failure)

    def _run(self) -> None:
        """ggml hangs up whenever it holds no memory on the worker, and calls again."""
        while True:
            with suppress(OSError), self._listener.accept()[0] as client:
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with client.makefile("rb") as requests:
                    self._serve(client, requests)

    def _serve(self, client: socket.socket, requests: BinaryIO) -> None:
        if _read(requests, _REQUEST.size + len(_NO_RDMA))[0] != _HELLO:
            return
        with socket.socket() as worker, worker.makefile("rb") as responses:
            greeting = self._greet(worker, responses)
            client.sendall(_SIZE.pack(len(greeting)) + greeting)
            while True:
                if answer := self._pass_on(requests, worker, responses):
                    client.sendall(answer)

    def _greet(self, worker: socket.socket, responses: BinaryIO) -> bytes:
        host, _, port = self.address.partition(":")
        start = "Start `tenuto worker` there, with a --host that this machine can reach."
        reached = False
        try:
            if not self.failure:
                worker.settimeout(GREETING_SECONDS)
                worker.connect((host, int(port)))
                reached = True
                worker.sendall(_REQUEST.pack(_HELLO, len(_NO_RDMA)) + _NO_RDMA)
                greeting = _response(responses, len(_ANSWERS[_HELLO]))[_SIZE.size :]
                if not greeting.startswith(_VERSION):
                    raise ConnectionError
                _keep_watch(worker)
                return greeting[:4] + _NO_RDMA
        except (OSError, UnicodeError) as error:
            if not reached:
                self.failure = f"Cannot reach the worker {self.address}: {_reason(error)}. {start}"
            elif isinstance(error, TimeoutError):
                self.failure = (
                    f"The worker {self.address} does not answer. It serves one process at a time: "
                    "unload the model that is using it, or start another worker."
                )
            else:
                self.failure = f"{self.address} is no worker for this version of Tenuto. {start}"
        return _ANSWERS[_HELLO]

    def _pass_on(self, requests: BinaryIO, worker: socket.socket, responses: BinaryIO) -> bytes:
        """One request. Raises only if ggml has hung up."""
        head = _read(requests, _REQUEST.size)
        command, size = _REQUEST.unpack(head)
        first = _read(requests, min(size, _CHUNK_BYTES))
        self._send(worker, head + first)
        for chunk in _chunks(requests, size - len(first)):
            self._send(worker, chunk)

        if (stand_in := _stand_in(command, first)) is None:
            return b""
        if not self.failure:
            try:
                return _response(responses, len(stand_in))
            except OSError as error:
                self._lose(error)
        return _SIZE.pack(len(stand_in)) + stand_in

    def _send(self, worker: socket.socket, data: bytes) -> None:
        if not self.failure:
            try:
                worker.sendall(data)
            except OSError as error:
                self._lose(error)

    def _lose(self, error: OSError) -> None:
        self.failure = (
            f"Lost the worker {self.address}, which held a part of the model: {_reason(error)}. "
            "Start it again, and load the model anew."
        )


def _stand_in(command: int, request: bytes) -> bytes | None:
    if command == _GET_TENSOR:
        return bytes(struct.unpack_from("<8xQ", request, _TENSOR_BYTES)[0])
    if command == _GET_TENSOR_2D:
        size, copies = struct.unpack_from("<8xQQ", request, _TENSOR_BYTES)
        return bytes(size * copies)
    return _ANSWERS.get(command)


def _response(responses: BinaryIO, size: int) -> bytes:
    if (head := _read(responses, _SIZE.size)) != _SIZE.pack(size):
        raise ConnectionError("its answer makes no sense")
    return head + _read(responses, size)


def _read(stream: BinaryIO, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise ConnectionError("it closed the connection")
    return data


def _chunks(stream: BinaryIO, size: int) -> Iterator[bytes]:
    for start in range(0, size, _CHUNK_BYTES):
        yield _read(stream, min(_CHUNK_BYTES, size - start))


def _keep_watch(worker: socket.socket) -> None:
    """A step may take any time, so it is the system that notices a machine that has gone."""
    worker.settimeout(None)
    worker.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in {
        "TCP_NODELAY": 1,
        "TCP_KEEPIDLE": _SILENCE_SECONDS // 2,
        "TCP_KEEPALIVE": _SILENCE_SECONDS // 2,  # the same, on macOS
        "TCP_KEEPINTVL": _SILENCE_SECONDS // 6,
        "TCP_KEEPCNT": 3,
        "TCP_USER_TIMEOUT": 1000 * _SILENCE_SECONDS,
    }.items():
        if hasattr(socket, name):
            worker.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).lower()
