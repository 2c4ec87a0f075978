"""Runs a server for a test, and talks to it."""

import json
import socket
import threading
import time

import httpx

from tenuto.server.config import Config
from tenuto.server.run import Server

HELLO = [{"role": "user", "content": "Hello"}]


class Running:
    """`url`; `http`, an httpx client for it; and `service`, for a look inside."""

    def __init__(self, **config):
        self._server = Server(Config(**{"port": 0} | config))
        self.port = self._server.address.port
        self.url, self.service = self._server.address.url, self._server.service
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        self._thread = threading.Thread(target=self._server.serve_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._server.force_exit = True
        self.stop()
        self.http.close()

    def begin_to_stop(self):
        self._server.should_exit = True

    def stop(self):
        self.begin_to_stop()
        self._thread.join(60)
        assert not self._thread.is_alive()

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def wait_for_hang_up(self, generation_id):
        if tracked := self.service.requests._by_id.get(generation_id):
            eventually(lambda: not tracked._readers)

    def loaded(self):
        models = self.http.get("/api/ps").json()["models"]
        return [model["name"].removesuffix(":latest") for model in models]


def lines(response):
    """The objects of a stream, in NDJSON or as server-sent events."""
    for line in response.iter_lines():
        if (data := line.removeprefix("data: ")).startswith("{"):
            yield json.loads(data)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.005)
    return result


def sent(server, path, body):
    """A socket with a request on it, for a client who never reads, or leaves at any moment."""
    data = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


def said(chunks):
    """The text of Ollama's chat chunks."""
    return "".join(chunk["message"]["content"] for chunk in chunks if "message" in chunk)


def leave_paused(server, body):
    """Reads the first chunk of an answer that pauses itself, and hangs up."""
    with server.http.stream("POST", "/api/chat", json=body | {"pause_after_chunk": True}) as reply:
        first = next(filter(None, (said([chunk]) for chunk in lines(reply))))
    server.wait_for_hang_up(body["generation_id"])
    return first
