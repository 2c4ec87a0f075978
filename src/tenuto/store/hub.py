"""A Hugging Face repository: one of its GGUF builds, or else its checkpoint, converted.

Only weights and the data files that the converter names are fetched, never code. The hub's own
client supplies the user's token and no more, since it starts a stopped download from zero.
"""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import httpx
from huggingface_hub import get_token

from tenuto.core.errors import (
    DownloadError,
    ModelFileError,
    ModelNotFoundError,
    SettingsError,
    TenutoError,
    UnsupportedModelError,
)
from tenuto.core.events import Report
from tenuto.core.files import file_name
from tenuto.core.urls import public
from tenuto.formats.header import shard_names
from tenuto.store import convert
from tenuto.store.builds import builds, choose, labels
from tenuto.store.convert.checkpoint import INDEX
from tenuto.store.convert.purposes import ADAPTER_CONFIG, OtherPurposeError, check_files
from tenuto.store.download import RemoteFile, download
from tenuto.store.http import DownloadSite
from tenuto.store.references import HubName, parse_name
from tenuto.store.weights import PLAIN_FILE_NAME, Recipe

DEFAULT_ADDRESS = "https://huggingface.co"
_METHOD_SUFFIX = re.compile(
    r"[-_.](gptq|awq|auto-?round|int\d|w\da\d+|fp8|nvfp4|bnb|exl\d|mlx|\d-?bit)(?![a-z]).*",
    re.IGNORECASE,
)


@contextmanager
def hub_recipe(name: HubName, quant: str | None, report: Report) -> Iterator[Recipe]:
    with connect(name, str(name)) as (server, address):
        yield Repository(server, address, name).recipe(quant or name.tag, report)


def download_files(
    subject: str, repo: str, remote: str, names: list[str], folder: Path, report: Report
) -> None:
    """Some files of the folder `remote`, in a repository that may be too large to list."""
    with connect(HubName(repo), subject) as (server, address):
        with server.parsing():
            tree = server.json_pages(f"{address}/api/models/{repo}/tree/main/{quote(remote)}")
            files = [_remote_file(f"{address}/{repo}/resolve/main", item) for item in tree]
        wanted = [file for file in files if file.name in names]
        if len(wanted) != len(names):
            raise ModelNotFoundError(f"{repo} has no {subject}. Check its name.")
        download(server, wanted, folder, report)


@contextmanager
def connect(name: HubName, subject: str) -> Iterator[tuple[DownloadSite, str]]:
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        raise DownloadError(f"{subject} has to be downloaded, and HF_HUB_OFFLINE is set. Unset it.")
    address = (os.environ.get("HF_ENDPOINT") or DEFAULT_ADDRESS).rstrip("/")
    headers = {"Authorization": f"Bearer {token}"} if (token := _token_for(address)) else {}
    explain = partial(_explain, name, subject, public(address))
    with closing(DownloadSite(subject, explain, headers)) as server:
        yield server, address


def _token_for(address: str) -> str | None:
    """A mirror gets the token that is set beside it, and never the one of `hf auth login`."""
    return get_token() if address == DEFAULT_ADDRESS else os.environ.get("HF_TOKEN", "").strip()


class Repository:
    """A repository at one commit, so that its files belong together."""

    def __init__(self, server: DownloadSite, address: str, name: HubName) -> None:
        self._server, self._address, self._name = server, address, name
        api = f"{address}/api/models/{name.repo}"
        info = server.json(api if name.revision == "main" else f"{api}/revision/{name.revision}")
        with server.parsing():
            self._commit = quote(info.get("sha") or name.revision)
            self._tags = [str(tag) for tag in info.get("tags") or ()]
            tree = server.json_pages(f"{api}/tree/{self._commit}?recursive=true")
            items = [item for item in tree if item["type"] == "file" and _is_plain(item["path"])]
            base = f"{address}/{name.repo}/resolve/{self._commit}"
            self.files = {item["path"]: _remote_file(base, item) for item in items}
            self._versions = {item["path"]: item.get("oid") or self._commit for item in items}

    def recipe(self, wanted: str | None, report: Report) -> Recipe:
        if path := choose(self.files, wanted):
            return self._gguf_recipe(path, report)
        if not builds(self.files):
            check_files(self._name.repo, self.files, self._adapter_config)
        names_file = wanted and wanted.lower().endswith(".gguf")
        if "config.json" in self.files and not names_file:
            try:
                return self._checkpoint_recipe(wanted, report)
            except (UnsupportedModelError, SettingsError):
                if not builds(self.files):
                    raise
        if available := labels(self.files):
            raise ModelNotFoundError(f"{self._name.repo} has no {wanted}. It has: {available}.")
        raise self._no_weights()

    def _adapter_config(self) -> object:
        return self._server.json(self.files[ADAPTER_CONFIG].url)

    def _gguf_recipe(self, path: str, report: Report) -> Recipe:
        paths = shard_names(path)
        files = self.require(paths)
        return Recipe(
            identity=self._identity(paths),
            file_name=files[0].name,
            make=lambda target, _: download(self._server, files, target.parent, report),
        )

    def _checkpoint_recipe(self, wanted: str | None, report: Report) -> Recipe:
        self._check_config()
        quant = convert.parse_quantization(wanted) if wanted else None
        paths = [path for path in convert.SIDE_FILES if path in self.files] + self.weight_paths()
        pairs = zip(self.require(paths), paths, strict=True)
        files = [replace(file, name=file_name(path)) for file, path in pairs]

        def make(target: Path, scratch: Path) -> None:
            download(self._server, files, scratch, report)
            convert.convert(scratch, target, quant, report)

        return Recipe(f"{self._identity(paths)} {quant}", PLAIN_FILE_NAME, make)

    def _check_config(self) -> None:
        config = self._server.json(self.files["config.json"].url)
        with self._server.parsing():
            config = {**config}
        try:
            convert.check_config(config, self.files)
        except convert.PrequantizedError as error:
            problem = f"is quantized with {error.method}, which Tenuto cannot convert"
            raise self._unsupported(f"{self._name.repo} {problem}.", prequantized=True) from error
        except OtherPurposeError:
            raise
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"{error}{self._gguf_command()}") from error

    def weight_paths(self) -> list[str]:
        """As the converter chooses them. Some repositories hold the weights twice."""
        if INDEX in self.files:
            index = self._server.json(self.files[INDEX].url)
            with self._server.parsing():
                return sorted({Path(name).name for name in index["weight_map"].values()})
        paths = [path for path in self.files if re.fullmatch(r"[^/]+\.safetensors", path)]
        if not paths:
            raise self._no_weights()
        return sorted([path for path in paths if path.startswith("model")] or paths)

    def require(self, paths: list[str]) -> list[RemoteFile]:
        for path in paths:
            if path not in self.files:
                raise ModelFileError(
                    f"The shard {path!r:.120} is missing from {self._name.repo}. "
                    "Choose another quantization or repository."
                )
        return [self.files[path] for path in paths]

    def _identity(self, paths: list[str]) -> str:
        return " ".join(
            f"{path} {self.files[path].sha256 or self._versions[path]}" for path in paths
        )

    def _no_weights(self) -> UnsupportedModelError:
        return self._unsupported(f"{self._name.repo} has no GGUF file or safetensors checkpoint.")

    def _unsupported(self, problem: str, prequantized: bool = False) -> UnsupportedModelError:
        otherwise = " Use a GGUF build of the model, or its unquantized safetensors."
        return UnsupportedModelError(problem + (self._gguf_command(prequantized) or otherwise))

    def _gguf_command(self, prequantized: bool = False) -> str:
        with suppress(TenutoError), self._server.parsing():  # a hint must not hide the error
            for repo in self._gguf_repositories(prequantized):
                if isinstance(parse_name(repo), HubName):
                    return f"\nThe hub has a GGUF build of the same model: tenuto run {repo}"
        return ""

    def _gguf_repositories(self, prequantized: bool) -> Iterator[str]:
        """Those that name the same base model, then those that only have the same name."""
        prefix = "base_model:quantized:"
        bases = [tag.removeprefix(prefix) for tag in self._tags if tag.startswith(prefix)]
        model = self._name.repo.partition("/")[2]
        plain = _METHOD_SUFFIX.sub("", model)
        for base in bases[:1] if prequantized and bases else [self._name.repo]:
            yield from self._search(("filter", prefix + base))
        for repo in self._search(("search", plain)):
            if repo.lower().endswith((f"/{plain}-gguf".lower(), f"_{plain}-gguf".lower())):
                yield repo

    def _search(self, condition: tuple[str, str]) -> list[str]:
        query = urlencode([condition, ("filter", "gguf"), ("sort", "downloads"), ("limit", "20")])
        found = self._server.json(f"{self._address}/api/models?{query}")
        return [model["id"] for model in found]


def _remote_file(base: str, item: dict[str, Any]) -> RemoteFile:
    path, size = item["path"], item.get("size")
    size_bytes = None if size is None else int(size)
    digest = (item.get("lfs") or {}).get("oid", "")
    sha256 = digest if re.fullmatch(r"[0-9a-f]{64}", digest) else None  # masked when gated
    name = file_name(path.rpartition("/")[2])
    return RemoteFile(f"{base}/{quote(path)}", name, size_bytes, sha256)


def _is_plain(path: str) -> bool:
    """Whether a path from the server is fit to be printed, and its last part to name a file."""
    return path.isprintable() and "\\" not in path


def _explain(
    name: HubName, subject: str, address: str, reply: httpx.Response
) -> TenutoError | None:
    code, status = reply.headers.get("X-Error-Code"), reply.status_code
    or_log_in = ", or run `hf auth login`" if address == DEFAULT_ADDRESS else ""
    if code == "GatedRepo":
        return DownloadError(
            f"{name.repo} is gated. Accept its terms at {address}/{name.repo}, "
            f"then set HF_TOKEN{or_log_in}."
        )
    if code == "RevisionNotFound":
        return ModelNotFoundError(f"{name.repo} has no revision {name.revision}. Check its name.")
    if reply.headers.get("X-Error-Message", "").startswith("Invalid credentials"):
        return DownloadError(f"The hub refused your token. Correct HF_TOKEN{or_log_in}.")
    if code == "RepoNotFound" or (status in (401, 404) and "/api/models/" in reply.url.path):
        return ModelNotFoundError(
            f"There is no model {subject}, here or on the hub. "
            "Check the name; for a private repository, set HF_TOKEN."
        )
    return None
