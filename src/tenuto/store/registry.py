"""A model in Ollama's registry."""

import hashlib
import os
from collections.abc import Generator
from contextlib import suppress
from urllib.request import parse_http_list, parse_keqv_list

import httpx

from tenuto.core.errors import (
    DownloadError,
    ModelNotFoundError,
    TenutoError,
    UnknownNameError,
    UnsupportedModelError,
)
from tenuto.core.events import Report
from tenuto.core.files import MALFORMED
from tenuto.store.download import DownloadRecipe, RemoteFile
from tenuto.store.http import DownloadSite
from tenuto.store.ollama import Layer, Manifest
from tenuto.store.references import OLLAMA_HOST, OllamaName
from tenuto.store.remote_header import check_runs, remote_header
from tenuto.store.weights import PLAIN_FILE_NAME

DEFAULT_ADDRESS = "https://registry.ollama.ai"
MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"


class Registry(DownloadSite):
    def __init__(self, name: OllamaName, report: Report) -> None:
        if name.host != OLLAMA_HOST:
            raise ModelNotFoundError(
                f"There is no file or model {name}. To pull from that registry, set "
                f"TENUTO_REGISTRY=https://{name.host} and use {OLLAMA_HOST} as the name's host."
            )
        super().__init__(str(name), report, _AnonymousToken())
        address = (os.environ.get("TENUTO_REGISTRY") or DEFAULT_ADDRESS).rstrip("/")
        base = f"{address}/v2/{name.namespace}/{name.model}"
        self._tag, self._manifests = name.tag, f"{base}/manifests/"
        self._blobs = f"{base}/blobs/sha256:"

    def recipe(self) -> DownloadRecipe:
        manifest = Manifest.parse(self.subject, self._manifest(self._tag), self._listed_manifest)
        recipe = self._download(manifest.weights(), **manifest.details(self._read_blob))
        assert recipe.header
        check_runs(recipe.header, self.subject)
        recipe.companions |= {k: self._download(one) for k, one in manifest.companions().items()}
        return recipe

    def _download(self, layer: Layer, **details: object) -> DownloadRecipe:
        url = self._blobs + layer.sha256
        file = RemoteFile(url, PLAIN_FILE_NAME, layer.sha256, layer.size_bytes, layer.sha256)
        recipe = DownloadRecipe(self, [file], **details)
        recipe.header = remote_header(self, recipe.files, self.report)
        return recipe

    def _manifest(self, reference: str) -> bytes:
        return self.read(self._manifests + reference, {"Accept": MANIFEST_TYPE})

    def _listed_manifest(self, layer: Layer) -> bytes:
        return self._manifest(f"sha256:{layer.sha256}")

    def _read_blob(self, layer: Layer) -> bytes:
        data = self.read(self._blobs + layer.sha256)
        if hashlib.sha256(data).hexdigest() != layer.sha256:
            raise DownloadError(
                f"The {layer.kind} layer of {self.subject} was damaged on the way. Try again."
            )
        return data

    def _refusal(self, host: str, reply: httpx.Response) -> TenutoError:
        if reply.status_code in (401, 404) and "/manifests/" in reply.url.path:
            return UnknownNameError(
                f"There is no model {self.subject}, here or in Ollama's public registry. "
                f"Check the name and tag at https://{OLLAMA_HOST}/library."
            )
        if reply.status_code == httpx.codes.PRECONDITION_FAILED:
            return UnsupportedModelError(
                f"Ollama's registry gives {self.subject} only to a newer Ollama. Pull it with "
                "Ollama, and Tenuto runs it from there, or pull its GGUF from Hugging Face."
            )
        return super()._refusal(host, reply)


class _AnonymousToken(httpx.Auth):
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
