"""A model in Ollama's registry."""

import hashlib
import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from urllib.request import parse_http_list, parse_keqv_list

import httpx

from tenuto.core.errors import DownloadError, ModelNotFoundError, TenutoError
from tenuto.core.events import Notice, Report
from tenuto.core.files import MALFORMED
from tenuto.store.download import RemoteFile, download
from tenuto.store.http import DownloadSite
from tenuto.store.ollama import Layer, Manifest
from tenuto.store.references import OLLAMA_HOST, OllamaName
from tenuto.store.weights import PLAIN_FILE_NAME, Recipe

DEFAULT_ADDRESS = "https://registry.ollama.ai"
MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"


@contextmanager
def registry_recipe(name: OllamaName, report: Report) -> Iterator[Recipe]:
    if name.host != OLLAMA_HOST:
        raise ModelNotFoundError(
            f"There is no file or model {name}. To pull from that registry, set "
            f"TENUTO_REGISTRY=https://{name.host} and use {OLLAMA_HOST} as the name's host."
        )
    address = (os.environ.get("TENUTO_REGISTRY") or DEFAULT_ADDRESS).rstrip("/")
    base = f"{address}/v2/{name.namespace}/{name.model}"
    server = DownloadSite(str(name), lambda reply: _explain(name, reply), auth=AnonymousToken())
    with closing(server):
        data = server.read(f"{base}/manifests/{name.tag}", {"Accept": MANIFEST_TYPE})
        manifest = Manifest.parse(str(name), data)
        layer = manifest.weights()
        if manifest.layer("projector"):
            report(Notice(f"{name} comes with image input, which Tenuto does not use."))
        file = RemoteFile(blob_url(base, layer), PLAIN_FILE_NAME, layer.size_bytes, layer.sha256)
        yield Recipe(
            identity=layer.sha256,
            file_name=file.name,
            make=lambda target, _: download(server, [file], target.parent, report),
            details=manifest.details(lambda layer: _read_blob(server, base, layer)),
        )


def blob_url(base: str, layer: Layer) -> str:
    return f"{base}/blobs/sha256:{layer.sha256}"


def _read_blob(server: DownloadSite, base: str, layer: Layer) -> bytes:
    data = server.read(blob_url(base, layer))
    if hashlib.sha256(data).hexdigest() != layer.sha256:
        raise DownloadError(
            f"The {layer.kind} layer of {server.subject} was damaged on the way. Try again."
        )
    return data


def _explain(name: OllamaName, reply: httpx.Response) -> TenutoError | None:
    if reply.status_code in (401, 404) and "/manifests/" in reply.url.path:
        return ModelNotFoundError(
            f"There is no model {name}, here or in Ollama's public registry. "
            f"Check the name and tag at https://{OLLAMA_HOST}/library."
        )
    return None


class AnonymousToken(httpx.Auth):
    """Answers a registry's challenge with the token that it gives to anybody."""

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        reply = yield request
        scheme, _, details = reply.headers.get("WWW-Authenticate", "").partition(" ")
        if reply.status_code != httpx.codes.UNAUTHORIZED or scheme.lower() != "bearer":
            return
        with suppress(*MALFORMED):  # then the refusal stands
            challenge = parse_keqv_list(parse_http_list(details))
            realm = httpx.URL(challenge.pop("realm")).copy_merge_params(challenge)
            if realm.netloc == request.url.netloc:
                granted = yield httpx.Request("GET", realm, extensions=request.extensions)
                granted.read()
                request.headers["Authorization"] = f"Bearer {granted.json()['token']}"
                yield request
