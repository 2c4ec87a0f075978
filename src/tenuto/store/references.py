"""What the text that a user gives as a model means. Nothing here touches the network.

`str(reference)` parses to an equal reference, and holds no credential. For the two kinds that are
names, it is the name under which the model is stored.
"""

import os
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias, TypeGuard
from urllib.parse import unquote

from tenuto.core.errors import ModelNotFoundError, SettingsError
from tenuto.core.files import StrPath, could_be_path, expand, file_name
from tenuto.core.urls import public

BUILT_IN = {
    "smollm2:135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2:360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2:1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
OLLAMA_HOST = "ollama.com"
ANY_GGUF = "*.[gG][gG][uU][fF]"

_MAX_NAME_LENGTH = 200  # a name must fit in a file name
_PART = r"[a-z0-9_][a-z0-9_.-]*"
_FILE = rf"(?:{_PART}/){{0,4}}{_PART}\.gguf"
_HUB_HOST = r"(?:hf\.co|huggingface\.co)"
_FLAGS = re.IGNORECASE | re.ASCII
_FILE_ENDING = re.compile(r"(?:-\d{5}-of-\d{5})?(?:\.gguf|\.toml|[.-])+$", _FLAGS)
_HUB_NAME = re.compile(
    rf"(?P<host>{_HUB_HOST}/)?(?P<repo>{_PART}/{_PART})"
    rf"(?:@(?P<revision>{_PART}))?(?::(?P<tag>{_FILE}|{_PART}))?",
    _FLAGS,
)
_HUB_URL = re.compile(
    rf"(?:https?://)?(?P<host>{_HUB_HOST})/(?P<repo>{_PART}/{_PART})"
    rf"(?:/(?:tree|blob|resolve)/(?P<revision>{_PART})(?:/(?P<tag>{_FILE}))?)?/?(?:\?.*)?",
    _FLAGS,
)
_OLLAMA_PREFIX = re.compile(r"(?:https?://)?(?:ollama\.com|registry\.ollama\.ai)/", _FLAGS)
_OLLAMA_NAME = re.compile(
    rf"(?:(?:(?P<host>{_PART}(?:\.{_PART}|:\d+))/)?(?P<namespace>{_PART})/)?"
    rf"(?P<model>{_PART})(?::(?P<tag>{_PART}))?",
    _FLAGS,
)


@dataclass(frozen=True)
class HubName:
    """A Hugging Face repository. `tag` is a quantization or the path of a file in it."""

    repo: str
    tag: str | None = None
    revision: str = "main"
    alias: str | None = None  # the built-in name that stands for it

    def __str__(self) -> str:
        host = "hf.co/" if _names_file(self.repo) else ""
        revision = f"@{self.revision}" if self.revision != "main" else ""
        return self.alias or host + self.repo + revision + (f":{self.tag}" if self.tag else "")


@dataclass(frozen=True)
class OllamaName:
    model: str
    tag: str = "latest"
    namespace: str = "library"
    host: str = OLLAMA_HOST

    def __str__(self) -> str:
        short = self.model + (f":{self.tag}" if self.tag != "latest" else "")
        in_library = (self.host, self.namespace) == (OLLAMA_HOST, "library")
        if in_library and short.lower() not in BUILT_IN and not _names_file(short):
            return short
        return f"{self.host}/{self.namespace}/{short}"


@dataclass(frozen=True)
class Url:
    """`url` is only for requests, since it may hold credentials."""

    url: str = field(repr=False, compare=False)
    public: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "public", public(self.url))

    def __str__(self) -> str:
        return self.public

    @property
    def file_name(self) -> str:
        name = unquote(re.split(r"[?#]", self.public)[0].rpartition("/")[2])
        plain = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[-100:]
        return file_name(plain.removesuffix(".gguf") + ".gguf")


Name: TypeAlias = HubName | OllamaName
Reference: TypeAlias = Name | Url | Path


def parse_reference(ref: StrPath, folder: Path | None = None) -> Reference:
    """Parses a reference. An existing file or model folder wins over a name spelled the same.

    A relative path in a text starts at `folder`, if there is one.
    """
    if isinstance(ref, os.PathLike):
        return expand(ref)
    if not isinstance(ref, str):
        raise SettingsError(f"A model is given as a name or a path, not {ref!r:.80}.")
    text = ref.strip()
    if not (text and could_be_path(text)):
        raise _no_reference(text)
    path = expand(folder / text if folder and not text.startswith("~") else text)
    if _holds_model(path):
        return path
    if name := parse_name(text):
        return name
    if text.lower().startswith(("http://", "https://")):
        return Url(text)
    if "://" in text:
        raise _no_reference(text)
    if text.startswith((".", "~")) or _names_file(text) or "/" in text or os.sep in text:
        return path
    raise _no_reference(text)


def is_team_file(reference: Reference) -> TypeGuard[Path]:
    return isinstance(reference, Path) and reference.suffix.lower() == ".toml"


def parse_name(text: str) -> Name | None:
    if len(text) > _MAX_NAME_LENGTH:
        return None
    if text.lower() in BUILT_IN:
        return HubName(BUILT_IN[text.lower()], alias=text.lower())
    if prefix := _OLLAMA_PREFIX.match(text):
        return _ollama_name(text[prefix.end() :])
    if match := _HUB_URL.fullmatch(text) or _HUB_NAME.fullmatch(text):
        if _names_file(match["repo"]) and not match["host"]:
            return None
        tag = None if str(match["tag"]).lower() == "latest" else match["tag"]
        return HubName(match["repo"], tag, match["revision"] or "main")
    return None if _names_file(text) else _ollama_name(text)


def only_name(ref: StrPath) -> Name:
    """Parses an untrusted reference. It accepts only a name, and never looks at the disk."""
    if isinstance(ref, str) and "://" not in ref and (name := parse_name(ref.strip())):
        return name
    raise SettingsError(
        f"{public(str(ref))!r:.80} is not a model's name, and paths and URLs are not accepted "
        "here. On the server's machine, give it a name with `tenuto pull PATH_OR_URL --as NAME`."
    )


def check_host(reference: Reference) -> None:
    if isinstance(reference, OllamaName) and reference.host != OLLAMA_HOST:
        raise SettingsError(
            f"{reference} names a registry, which is not accepted here. On the server's machine, "
            f"run `TENUTO_REGISTRY=https://{reference.host} tenuto pull "
            f"{OLLAMA_HOST}/{reference.namespace}/{reference.model}:{reference.tag}`."
        )


def checked_name(text: str) -> str:
    """A name that a user chose, as it is stored."""
    if name := parse_name(text):
        return str(name)
    raise SettingsError(
        f"{public(text)!r:.80} cannot name a model. "
        "Use letters, digits and . _ -, as in mine:small."
    )


def name_from_file(text: str) -> str:
    """A valid name for a model that has only a file's or a folder's."""
    letters = unicodedata.normalize("NFD", text)  # macOS may have done so already
    plain = "".join(letter for letter in letters if not unicodedata.combining(letter))
    name = re.sub(r"[^\w.-]+", "-", plain, flags=_FLAGS).lstrip(".-")
    return _FILE_ENDING.sub("", _FILE_ENDING.sub("", name)[:100]) or "model"


def default_name(source: Url | Path) -> str:
    return name_from_file(source.file_name if isinstance(source, Url) else source.name)


def _ollama_name(text: str) -> OllamaName | None:
    if not (match := _OLLAMA_NAME.fullmatch(text)):
        return None
    usual = {"host": OLLAMA_HOST, "namespace": "library", "tag": "latest"}
    given = {part: value for part, value in match.groupdict().items() if value}
    name = OllamaName(**{k: v for k, v in given.items() if v.lower() != usual.get(k)})
    return name if name.host == OLLAMA_HOST or not _names_file(str(name)) else None


def _names_file(text: str) -> bool:
    return text.lower().endswith((".gguf", ".toml"))


def _holds_model(path: Path) -> bool:
    try:
        configs = (path / "config.json", path / "adapter_config.json")
        return path.is_file() or any(map(Path.is_file, configs)) or any(path.glob(ANY_GGUF))
    except OSError:  # too long for a path, or in a folder that is not ours to read
        return False


def _no_reference(text: str) -> ModelNotFoundError:
    return ModelNotFoundError(
        f"{public(text)!r:.80} is not a model reference. Give a name such as smollm2:360m, "
        "a repository such as org/repo, a GGUF or team file, a folder or a URL."
    )
