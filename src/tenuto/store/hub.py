"""A Hugging Face repository: one of its GGUF builds, or else its checkpoint, converted.

Only weights and the data files that the converter names are fetched, never code. The hub's own
client supplies the user's token and no more, since it starts a stopped download from zero.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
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
from tenuto.store.builds import builds, choose, label
from tenuto.store.convert.checkpoint import INDEX, weight_files
from tenuto.store.download import DownloadRecipe, RemoteFile, download
from tenuto.store.http import DownloadSite
from tenuto.store.purposes import ADAPTER_CONFIG, OtherPurposeError, check_files
from tenuto.store.references import HubName, parse_name
from tenuto.store.weights import PLAIN_FILE_NAME, Recipe

DEFAULT_ADDRESS = "https://huggingface.co"
_NO_WEIGHTS = "has no GGUF file or safetensors checkpoint"
_METHOD_SUFFIX = re.compile(
    r"[-_.](gptq|awq|auto-?round|int\d|w\da\d+|fp8|nvfp4|bnb|exl\d|mlx|\d-?bit)(?![a-z]).*",
    re.IGNORECASE,
)


class Repository(DownloadSite):
    """A repository. `recipe` lists its `files` at one commit, so that they belong together."""

    def __init__(self, name: HubName, subject: str) -> None:
        if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
            raise DownloadError(
                f"{subject} has to be downloaded, and HF_HUB_OFFLINE is set. Unset it."
            )
        address = (os.environ.get("HF_ENDPOINT") or DEFAULT_ADDRESS).rstrip("/")
        # A mirror gets only HF_TOKEN, and never the token that `hf auth login` saved.
        is_mirror = address != DEFAULT_ADDRESS
        token = os.environ.get("HF_TOKEN", "").strip() if is_mirror else get_token()
        super().__init__(subject, headers={"Authorization": f"Bearer {token}"} if token else {})
        self._name, self._address, self._api = name, address, f"{address}/api/models/{name.repo}"

    def download_files(self, remote: str, names: list[str], folder: Path, report: Report) -> None:
        """Downloads `names` from the folder `remote`, without listing the whole repository."""
        with self.parsing():
            tree = self.json_pages(f"{self._api}/tree/main/{quote(remote)}")
            files = [self._remote_file("main", item) for item in tree]
        wanted = [file for file in files if file.name in names]
        if len(wanted) != len(names):
            raise ModelNotFoundError(f"{self._name.repo} has no {self.subject}. Check its name.")
        download(self, wanted, folder, report)

    def recipe(self, wanted: str | None) -> Recipe:
        self._list_files()
        if path := choose(self.files, wanted):
            paths = shard_names(path)
            return DownloadRecipe(self, self.require(paths), self._identity(paths))
        if not builds(self.files):
            check_files(self._name.repo, self.files, partial(self.read_json, ADAPTER_CONFIG))
        names_file = wanted and wanted.lower().endswith(".gguf")
        if "config.json" in self.files and not names_file:
            try:
                return self._checkpoint_recipe(wanted)
            except (UnsupportedModelError, SettingsError):
                if not builds(self.files):
                    raise
        if available := ", ".join(dict.fromkeys(map(label, builds(self.files)))):
            raise ModelNotFoundError(f"{self._name.repo} has no {wanted}. It has: {available}.")
        raise self._unsupported(_NO_WEIGHTS)

    def _list_files(self) -> None:
        revision = self._name.revision
        info = self.json(self._api if revision == "main" else f"{self._api}/revision/{revision}")
        with self.parsing():
            commit = quote(info.get("sha") or revision)
            self._tags = [str(tag) for tag in info.get("tags") or ()]
            tree = self.json_pages(f"{self._api}/tree/{commit}?recursive=true")
            items = [item for item in tree if item["type"] == "file" and _is_plain(item["path"])]
            self.files = {item["path"]: self._remote_file(commit, item) for item in items}
            self._versions = {item["path"]: item.get("oid") or commit for item in items}

    def _remote_file(self, commit: str, item: dict[str, Any]) -> RemoteFile:
        path, size = item["path"], item.get("size")
        size_bytes = None if size is None else int(size)
        digest = (item.get("lfs") or {}).get("oid", "")
        sha256 = digest if re.fullmatch(r"[0-9a-f]{64}", digest) else None  # masked when gated
        name = file_name(path.rpartition("/")[2])
        url = f"{self._address}/{self._name.repo}/resolve/{commit}/{quote(path)}"
        return RemoteFile(url, name, size_bytes, sha256)

    def _checkpoint_recipe(self, wanted: str | None) -> Recipe:
        self._check_config()
        quant = convert.parse_quantization(wanted) if wanted else None
        paths = [path for path in convert.SIDE_FILES if path in self.files] + self.weight_paths()
        pairs = zip(self.require(paths), paths, strict=True)
        files = [replace(file, name=file_name(path)) for file, path in pairs]

        def make(target: Path, scratch: Path, report: Report) -> None:
            download(self, files, scratch, report)
            convert.convert(scratch, target, quant, report)

        return Recipe(f"{self._identity(paths)} {quant}", PLAIN_FILE_NAME, make)

    def _check_config(self) -> None:
        config = self.read_json("config.json")
        try:
            convert.check_config(config, self.files)
        except convert.PrequantizedError as error:
            problem = f"is quantized with {error.method}, which Tenuto cannot convert"
            raise self._unsupported(problem, prequantized=True) from error
        except OtherPurposeError:
            raise
        except UnsupportedModelError as error:
            raise UnsupportedModelError(f"{error}{self._gguf_command()}") from error

    def read_json(self, path: str) -> dict[str, Any]:
        with self.parsing():
            return {**self.json(self.files[path].url)}

    def weight_paths(self) -> list[str]:
        with self.parsing():
            paths = weight_files(self.files, self.read_json(INDEX) if INDEX in self.files else {})
        if not paths:
            raise self._unsupported(_NO_WEIGHTS)
        return paths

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

    def _unsupported(self, problem: str, prequantized: bool = False) -> UnsupportedModelError:
        otherwise = " Use a GGUF build of the model, or its unquantized safetensors."
        way_out = self._gguf_command(prequantized) or otherwise
        return UnsupportedModelError(f"{self._name.repo} {problem}.{way_out}")

    def _gguf_command(self, prequantized: bool = False) -> str:
        with suppress(TenutoError), self.parsing():  # a hint must not hide the error
            for repo in self._gguf_repositories(prequantized):
                if isinstance(parse_name(repo), HubName):
                    return f"\nThe hub has a GGUF build of the same model: tenuto run {repo}"
        return ""

    def _gguf_repositories(self, prequantized: bool) -> Iterator[str]:
        """GGUF repositories with the same base model, then those with a similar name."""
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
        found = self.json(f"{self._address}/api/models?{query}")
        return [model["id"] for model in found]

    def _refusal(self, host: str, reply: httpx.Response) -> TenutoError:
        name, address = self._name, public(self._address)
        code, status = reply.headers.get("X-Error-Code"), reply.status_code
        or_log_in = ", or run `hf auth login`" if address == DEFAULT_ADDRESS else ""
        if code == "GatedRepo":
            return DownloadError(
                f"{name.repo} is gated. Accept its terms at {address}/{name.repo}, "
                f"then set HF_TOKEN{or_log_in}."
            )
        if code == "RevisionNotFound":
            return ModelNotFoundError(
                f"{name.repo} has no revision {name.revision}. Check its name."
            )
        if reply.headers.get("X-Error-Message", "").startswith("Invalid credentials"):
            return DownloadError(f"The hub refused your token. Correct HF_TOKEN{or_log_in}.")
        if code == "RepoNotFound" or (status in (401, 404) and "/api/models/" in reply.url.path):
            return ModelNotFoundError(
                f"There is no model {self.subject}, here or on the hub. "
                "Check the name; for a private repository, set HF_TOKEN."
            )
        return super()._refusal(host, reply)


def _is_plain(path: str) -> bool:
    """Whether a path from the server is fit to be printed, and its last part to name a file."""
    return path.isprintable() and "\\" not in path
