"""A file server, a Hugging Face hub and an Ollama registry on loopback."""

import hashlib
import json
import re
import socket
import threading
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


@dataclass
class Request:
    path: str
    query: dict
    headers: dict
    method: str = "GET"

    @property
    def is_for_header(self):
        return bool(re.fullmatch(r"bytes=\d+-\d+", self.headers.get("Range", "")))


@dataclass
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    sent_bytes: int | None = None  # the connection breaks after so many


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def json_reply(value, **headers):
    return Reply(200, json.dumps(value).encode(), headers)


def closed_address():
    """An address on loopback where nothing listens, and no later server will."""
    return f"http://127.0.0.1:{_idle_connection()[0].getsockname()[1]}"


@cache
def _idle_connection():
    """Both ends. The system gives the caller's port to nobody else, and refuses calls to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        caller = socket.create_connection(listener.getsockname(), source_address=("127.0.0.1", 0))
        return caller, listener.accept()[0]


class FileServer:
    """Serves `files` by path. `tamper(request, reply)` may change any reply before it is sent."""

    def __init__(self):
        self.files = {}
        self.requests = []
        self.ranges = True
        self.tamper = lambda request, reply: None
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.site = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def add(self, files):
        """Returns the URL of the first."""
        self.files |= {f"/{name}": data for name, data in files.items()}
        return f"{self.url}/{next(iter(files))}"

    def reply(self, request):
        if (data := self.files.get(request.path)) is None:
            return Reply(404)
        headers = {"ETag": f'"{sha256(data)}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
        if not (wanted and self.ranges):
            return Reply(200, data, headers)
        first, last = int(wanted[1]), int(wanted[2] or len(data) - 1)
        if first >= len(data):
            return Reply(416)
        headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
        return Reply(206, data[first : last + 1], headers)


class Hub(FileServer):
    """Lists files three to a page, and redirects each download to `storage`."""

    COMMIT = "c0ffee" * 6 + "0123"

    def __init__(self, storage):
        super().__init__()
        self.storage = storage
        self.repos = {}
        self.tags = {}
        self.tokens = {}

    def publish(self, repo, files, *, tags=(), token=None):
        """With a `token`, the repository is gated."""
        self.repos[repo], self.tags[repo], self.tokens[repo] = files, list(tags), token
        self.storage.add({f"{repo}/{path}": data for path, data in files.items()})

    def reply(self, request):
        if request.path == "/api/models":
            return self._search(request.query)
        api, repo, rest = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)(.*)", request.path).groups()
        if repo not in self.repos:
            return Reply(401)
        if api and rest.startswith("/tree/"):
            return self._tree(request, repo)
        if api and rest not in ("", "/revision/v1"):
            return Reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if api:
            return json_reply({"id": repo, "sha": self.COMMIT, "tags": self.tags[repo]})
        token = self.tokens[repo]
        if token and request.headers.get("Authorization") != f"Bearer {token}":
            return Reply(401, headers={"X-Error-Code": "GatedRepo"})
        path = rest.removeprefix(f"/resolve/{self.COMMIT}/")
        return Reply(302, headers={"Location": f"{self.storage.url}/{repo}/{path}"})

    def _tree(self, request, repo):
        items = [
            {"type": "file", "path": path, "size": len(data), "oid": sha256(data)[:40]}
            | ({} if path.endswith(".json") else {"lfs": _lfs(data)})
            for path, data in self.repos[repo].items()
        ]
        start = int(request.query.get("cursor", ["0"])[0])
        link = f'<{self.url}{request.path}?recursive=true&cursor={start + 3}>; rel="next"'
        return json_reply(items[start:][:3], **({"Link": link} if items[start + 3 :] else {}))

    def _search(self, query):
        text = query.get("search", [""])[0].lower()
        found = [
            repo
            for repo, tags in self.tags.items()
            if text in repo.lower() and set(query.get("filter", [])) <= set(tags)
        ]
        return json_reply([{"id": repo} for repo in found])


def _lfs(data):
    return {"oid": sha256(data), "size": len(data), "pointerSize": 134}


class Registry(FileServer):
    """Redirects each blob to `storage`. With a `token`, it challenges whoever comes without."""

    def __init__(self, storage):
        super().__init__()
        self.storage = storage
        self.token = None

    def publish(self, name, **layers):
        """`name` is `namespace/model:tag`."""
        manifest, blobs = ollama_model(**layers)
        self.add({"v2/{}/manifests/{}".format(*name.split(":")): manifest})
        self.storage.add({f"sha256:{digest}": data for digest, data in blobs.items()})

    def reply(self, request):
        if request.path == "/token":
            return json_reply({"token": self.token})
        if self.token and request.headers.get("Authorization") != f"Bearer {self.token}":
            challenge = f'Bearer realm="{self.url}/token",service="registry",scope="pull"'
            return Reply(401, headers={"WWW-Authenticate": challenge})
        if digest := request.path.partition("/blobs/")[2]:
            return Reply(307, headers={"Location": f"{self.storage.url}/{digest}"})
        return super().reply(request)


def ollama_model(**layers):
    """A manifest, and its blobs by digest."""
    listed = [
        {
            "mediaType": f"application/vnd.ollama.image.{kind}",
            "digest": f"sha256:{sha256(data)}",
            "size": len(data),
        }
        for kind, data in layers.items()
    ]
    manifest = json.dumps({"schemaVersion": 2, "layers": listed}).encode()
    return manifest, {sha256(data): data for data in layers.values()}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site, url = self.server.site, urlsplit(self.path)
        request = Request(unquote(url.path), parse_qs(url.query), dict(self.headers), self.command)
        site.requests.append(request)
        reply = site.reply(request)
        site.tamper(request, reply)
        try:
            self.send_response(reply.status)
            for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.body[: reply.sent_bytes] * (self.command == "GET"))
        except ConnectionError:
            pass  # the client has read all that it wants

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *_):
        pass
