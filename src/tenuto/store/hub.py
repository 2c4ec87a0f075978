"""A Hugging Face repository: one of its GGUF builds, or else its checkpoint, converted.

Only weights and the data files that the converter names are fetched, never code. The hub's own
client lists and searches, and knows its cache and Xet. It throws a stopped download away, so where
a plain request can get a file, we make that ourselves.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import httpx
import httpx2
from huggingface_hub import HfApi, RepoFile, constants, get_token
from huggingface_hub.errors import HfHubHTTPError
from tqdm import tqdm

from tenuto.core.errors import (
    DownloadError,
    ModelFileError,
    ModelNotFoundError,
    NotAModelError,
    SettingsError,
    TenutoError,
    UnknownNameError,
    UnsupportedModelError,
)
from tenuto.core.events import Report
from tenuto.core.files import file_name
from tenuto.core.urls import public
from tenuto.formats.adapter import is_adapter
from tenuto.formats.head import head_fits, is_only_head
from tenuto.formats.header import Header, shard_names
from tenuto.store import convert, hub_cache
from tenuto.store.adapters import peft_recipe
from tenuto.store.builds import builds, candidates, family, heads, label, projectors
from tenuto.store.convert.checkpoint import INDEX, weight_files
from tenuto.store.download import DownloadRecipe, RemoteFile, download, identity_of
from tenuto.store.http import DownloadSite
from tenuto.store.purposes import ADAPTER_CONFIG, ADAPTER_WEIGHTS, OtherPurposeError, check_files
from tenuto.store.references import HubName, parse_name
from tenuto.store.remote_header import check_runs, remote_header
from tenuto.store.weights import PLAIN_FILE_NAME, Recipe

DEFAULT_ADDRESS = "https://huggingface.co"
_T = TypeVar("_T")
_NO_WEIGHTS = "has no GGUF file or safetensors checkpoint"
_METHOD_SUFFIX = re.compile(
    r"[-_.](gptq|awq|auto-?round|int\d|w\da\d+|fp8|nvfp4|bnb|exl\d|mlx|\d-?bit)(?![a-z]).*",
    re.IGNORECASE,
)


class Repository(DownloadSite):
    """A repository. `recipe` lists its `files` at one commit, so that they belong together."""

    def __init__(self, name: HubName, subject: str, report: Report) -> None:
        address = (os.environ.get("HF_ENDPOINT") or DEFAULT_ADDRESS).rstrip("/")
        # A mirror gets only HF_TOKEN, and never the token that `hf auth login` saved.
        is_mirror = address != DEFAULT_ADDRESS
        token = os.environ.get("HF_TOKEN", "").strip() if is_mirror else get_token()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        super().__init__(subject, report, headers=headers)
        self._name, self._address, self._api = name, address, HfApi(address, token or False)
        offline = os.environ.get("HF_HUB_OFFLINE", "")
        self._is_offline = offline.upper() in constants.ENV_VARS_TRUE_VALUES
        self.files: dict[str, RemoteFile] = {}
        self._tags: list[str] = []

    def download_files(self, remote: str, names: list[str], folder: Path) -> None:
        """Downloads `names` from the folder `remote`, without listing the whole repository."""
        self._list_files("main", remote)
        wanted = [file for file in self.files.values() if file.name in names]
        if len(wanted) != len(names):
            raise ModelNotFoundError(f"{self._name.repo} has no {self.subject}. Check its name.")
        download(self, wanted, folder, self.report)

    def adapter_recipe(self, base: Header) -> Recipe:
        self._list_latest()
        paths = [ADAPTER_CONFIG, ADAPTER_WEIGHTS]
        if self.files.keys() >= set(paths):
            files = self.require(paths)
            fetch = partial(download, self, files, briefly=True)
            return peft_recipe(identity_of(files), base, fetch)
        for recipe, header in map(self._with_header, candidates(self.files, self._name.tag)):
            if is_adapter(header):
                return recipe
        raise ModelNotFoundError(
            f"{self._name.repo} has no LoRA adapter, as safetensors or a GGUF. Check its name."
        )

    def recipe(self, wanted: str | None) -> Recipe:
        self._list_latest()
        if recipe := self._gguf_recipe(wanted):
            return recipe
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

    def head_for(self, model: Header) -> HubName | None:
        """A file with a draft head that fits the model."""
        self._list_latest()
        for path in heads(self.files):
            _, head = self._with_header(path)
            if is_only_head(head) and head_fits(head, model):
                return replace(self._name, tag=path, alias=None)
        return None

    def _gguf_recipe(self, wanted: str | None) -> Recipe | None:
        """Draft heads and projectors lie beside a model, and only their headers tell them apart."""
        first_refusal, names_file = None, wanted and wanted.lower().endswith(".gguf")
        for path in candidates(self.files, wanted):
            paths = shard_names(path)
            try:
                recipe, header = self._with_header(path)
                if names_file and is_only_head(header):
                    return recipe
                check_runs(header, f"{path} of {self._name.repo}")
            except NotAModelError as refusal:
                first_refusal = first_refusal or refusal
                self.files = {name: file for name, file in self.files.items() if name not in paths}
            else:
                recipe.companions |= self._projector(path)
                return recipe
        if first_refusal and (
            names_file or not (builds(self.files) or "config.json" in self.files)
        ):
            raise first_refusal
        return None

    def _projector(self, model: str) -> dict[str, Recipe]:
        """One that is named after the model comes first, for a repository with several."""
        own = family(model.rpartition("/")[2])
        paths = sorted(projectors(self.files), key=lambda p: family(p.rpartition("/")[2]) != own)
        for recipe, header in map(self._with_header, paths):
            if header.metadata.get("clip.has_vision_encoder"):
                return {"projector": recipe}
        return {}

    def _with_header(self, path: str) -> tuple[DownloadRecipe, Header]:
        recipe = DownloadRecipe(self, self.require(shard_names(path)))
        recipe.header = remote_header(self, recipe.files, self.report)
        return recipe, recipe.header

    def _list_latest(self) -> None:
        commit = self._name.revision
        if not self._is_offline:
            revision = None if commit == "main" else unquote(commit)
            info = self._ask(lambda: self._api.model_info(self._name.repo, revision=revision))
            commit, self._tags = info.sha or commit, list(map(str, info.tags or ()))
        self._list_files(commit)

    def _list_files(self, commit: str, folder: str | None = None) -> None:
        def listed() -> dict[str, RemoteFile]:
            tree = self._api.list_repo_tree(
                self._name.repo, folder, recursive=True, revision=commit
            )
            items = (item for item in tree if isinstance(item, RepoFile) and _is_plain(item.path))
            return {item.path: self._remote_file(commit, item) for item in items}

        self.files = self._in_cache(commit) if self._is_offline else self._ask(listed)

    def _in_cache(self, revision: str) -> dict[str, RemoteFile]:
        found = {}
        for path, blob in hub_cache.files(self._name.repo, unquote(revision)).items():
            item = RepoFile(path=path, size=blob.stat().st_size, oid=blob.name)  # type: ignore[no-untyped-call]
            found[path] = replace(self._remote_file(revision, item), cached=blob)
        if not found:
            raise DownloadError(
                f"{self.subject} has to be downloaded, and HF_HUB_OFFLINE is set. Unset it."
            )
        return found

    def _remote_file(self, commit: str, item: RepoFile) -> RemoteFile:
        repo, path, digest = self._name.repo, item.path, item.lfs.sha256 if item.lfs else ""
        sha256 = digest if re.fullmatch(r"[0-9a-f]{64}", digest) else None  # masked when gated
        url = f"{self._address}/{repo}/resolve/{quote(commit)}/{quote(path)}"
        cached = hub_cache.find(repo, commit, path, sha256, item.size)
        needs_xet = item.size > constants.MAX_HTTP_DOWNLOAD_SIZE
        fetch = partial(self._through_xet, commit, path) if needs_xet else None
        name, version = file_name(path.rpartition("/")[2]), sha256 or item.blob_id or commit
        return RemoteFile(url, name, f"{path} {version}", item.size, sha256, cached, fetch)

    def _through_xet(
        self, commit: str, path: str, target: Path, on_progress: Callable[[int], None]
    ) -> None:
        with TemporaryDirectory(dir=target.parent) as folder:
            fetch = partial(self._api.hf_hub_download, self._name.repo, path, revision=commit)
            bar = _progress_bar(on_progress)
            try:
                Path(self._ask(lambda: fetch(local_dir=folder, tqdm_class=bar))).replace(target)
            except RuntimeError as error:  # as Xet's client reports every failure
                raise DownloadError(
                    f"The download of {self.subject} broke off ({error!s:.200}). Try again."
                ) from error

    def _ask(self, question: Callable[[], _T]) -> _T:
        """Calls the hub's client, and words its failures as our own requests' are."""

        def attempt() -> _T:
            try:
                with self.parsing():
                    return question()
            except HfHubHTTPError as error:
                reply: Any = error.response
                raise self._refusal(reply.url.netloc.decode(), reply) from error
            except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
                raise self._unreachable(public(self._address).partition("//")[2], error) from error
            except (httpx2.InvalidURL, httpx2.UnsupportedProtocol):
                raise DownloadError("HF_ENDPOINT is no valid http(s) address. Check it.") from None
            except httpx2.HTTPError as error:
                raise self.interrupted(type(error).__name__) from error

        return self.retrying(attempt)

    def _checkpoint_recipe(self, wanted: str | None) -> Recipe:
        self._check_config()
        quant = convert.parse_quantization(wanted) if wanted else None
        paths = [path for path in convert.SIDE_FILES if path in self.files] + self.weight_paths()
        pairs = zip(self.require(paths), paths, strict=True)
        files = [replace(file, name=file_name(path)) for file, path in pairs]

        def make(target: Path, scratch: Path, report: Report) -> None:
            download(self, files, scratch, report, briefly=True)
            convert.convert(scratch, target, quant, report)

        return Recipe(f"{identity_of(files)} {quant}", PLAIN_FILE_NAME, make)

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
            file = self.files[path]
            return {**json.loads(file.cached.read_bytes() if file.cached else self.read(file.url))}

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

    def _unsupported(self, problem: str, prequantized: bool = False) -> UnsupportedModelError:
        otherwise = " Use a GGUF build of the model, or its unquantized safetensors."
        way_out = self._gguf_command(prequantized) or otherwise
        return UnsupportedModelError(f"{self._name.repo} {problem}.{way_out}")

    def _gguf_command(self, prequantized: bool = False) -> str:
        with suppress(TenutoError), self.parsing():  # a hint must not hide the error
            for repo in () if self._is_offline else self._gguf_repositories(prequantized):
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
            yield from self._search(prefix + base)
        for repo in self._search(text=plain):
            if repo.lower().endswith((f"/{plain}-gguf".lower(), f"_{plain}-gguf".lower())):
                yield repo

    def _search(self, *tags: str, text: str | None = None) -> list[str]:
        query: dict[str, Any] = {"filter": [*tags, "gguf"], "search": text, "sort": "downloads"}
        return self._ask(lambda: [model.id for model in self._api.list_models(**query, limit=20)])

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
            return UnknownNameError(
                f"There is no model {self.subject}, here or on the hub. "
                "Check the name; for a private repository, set HF_TOKEN."
            )
        return super()._refusal(host, reply)


def _progress_bar(on_progress: Callable[[int], None]) -> type:
    """The hub's client reports only to a progress bar. This one draws nothing."""

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            super().__init__(total=options.get("total"), disable=True)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            on_progress(int(self.n))

    return Bar


def _is_plain(path: str) -> bool:
    """Whether a path from the server is fit to be printed, and its last part to name a file."""
    return path.isprintable() and "\\" not in path
