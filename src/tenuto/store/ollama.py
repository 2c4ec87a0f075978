"""Ollama's manifests, and the models in its store. That store is only ever read."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from tenuto.core.errors import ModelFileError, SettingsError, TenutoError, UnsupportedModelError
from tenuto.core.events import Notice, Report
from tenuto.core.files import MALFORMED, expand
from tenuto.core.messages import Message
from tenuto.core.options import LoadOptions
from tenuto.core.settings import Settings
from tenuto.store import teams
from tenuto.store.entry import ModelEntry
from tenuto.store.references import parse_name

_LAYER_PREFIX = "application/vnd.ollama.image."
_MAX_TEXT_LAYER_BYTES = 2**22
_APP_DATABASES = (
    "~/Library/Application Support/Ollama/db.sqlite",
    "~/AppData/Local/Ollama/db.sqlite",
)
NO_TEMPLATE = re.compile(r"\s*(\{\{\s*\.Prompt\s*\}\}\s*)?")  # as Ollama writes that
SETTING_NAMES = {"num_predict": "max_tokens"}  # the others have Ollama's names


@dataclass(frozen=True)
class Layer:
    kind: str
    sha256: str
    size_bytes: int


@dataclass(frozen=True)
class Manifest:
    name: str
    layers: tuple[Layer, ...]

    @classmethod
    def parse(cls, name: str, data: bytes, read_listed: Callable[[Layer], bytes]) -> "Manifest":
        """A newer manifest may list one for each of Ollama's engines. That for GGUF is taken."""
        try:
            manifest = json.loads(data)
            if listed := manifest.get("manifests"):
                chosen = max(listed, key=_suitability)
                manifest = json.loads(read_listed(_layer({"size": 0, **chosen})))
            layers = [_layer(layer) for layer in manifest["layers"] or ()]
            if config := manifest.get("config"):
                layers.append(_layer({"size": 0, **config, "mediaType": "config"}))
            return cls(name, tuple(layers))
        except MALFORMED as error:
            raise _damaged(name, "manifest") from error

    def layer(self, kind: str) -> Layer | None:
        return next((layer for layer in self.layers if layer.kind == kind), None)

    def weights(self) -> Layer:
        if sum(layer.kind == "adapter" for layer in self.layers) > 1:
            raise UnsupportedModelError(
                f"{self.name} has several LoRA adapters, and Tenuto applies one. Merge them."
            )
        if layer := self.layer("model"):
            return layer
        raise UnsupportedModelError(
            f"{self.name} has no GGUF weights: it is a cloud or an MLX model. Use another tag."
        )

    def companions(self) -> dict[str, Layer]:
        """Its other GGUF files, by their fields in a `ModelEntry`."""
        layers = {kind: self.layer(kind) for kind in ("projector", "adapter")}
        own = self.weights().sha256
        return {kind: layer for kind, layer in layers.items() if layer and layer.sha256 != own}

    def details(self, read: Callable[[Layer], bytes]) -> dict[str, Any]:
        """The layers of text, as fields of a `ModelEntry`."""

        def text(kind: str) -> str:
            layers = [layer for layer in self.layers if layer.kind == kind]
            if sum(layer.size_bytes for layer in layers) > _MAX_TEXT_LAYER_BYTES:
                raise _damaged(self.name, f"{kind} layer")
            wanted = layers if kind == "license" else layers[:1]
            return "\n".join(read(layer).decode(errors="replace") for layer in wanted)

        try:
            options = dict(json.loads(text("params") or "{}") or {})
            listed = json.loads(text("messages") or "[]") or ()
            messages = [Message(message["role"], message["content"]) for message in listed]
            renderer = json.loads(text("config") or "{}").get("renderer")
        except MALFORMED as error:
            raise _damaged(self.name, "config, params layer or messages layer") from error
        template = text("template") or text("prompt")
        return {
            "ollama_template": None if NO_TEMPLATE.fullmatch(template) else template,
            "renderer": renderer if renderer and isinstance(renderer, str) else None,
            "system": text("system") or None,
            "parameters": _parameters(options),
            "context": _context(options),
            "messages": tuple(message.as_dict() for message in messages),
            "license": text("license") or None,
        }


def entries(report: Report) -> Iterator[ModelEntry]:
    """The models that Ollama has. Those that cannot be read are reported."""
    for root in _roots():
        with suppress(OSError):
            newest_first = (sorted(root.glob(f"manifests{v}/*/*/*/*")) for v in ("-v2", ""))
            for path in chain(*newest_first):
                if name := parse_name("{}/{}/{}:{}".format(*path.parts[-4:])):
                    try:
                        yield _read_entry(str(name), path)
                    except TenutoError as error:
                        report(Notice(str(error)))


def _read_entry(name: str, manifest_path: Path) -> ModelEntry:
    def blob(layer: Layer) -> Path:
        return manifest_path.parents[4] / "blobs" / f"sha256-{layer.sha256}"

    def read(layer: Layer) -> bytes:
        return blob(layer).read_bytes()

    try:
        manifest = Manifest.parse(name, manifest_path.read_bytes(), read)
        path = blob(manifest.weights())
        path.stat()
        details = manifest.details(read)
        details |= {role: blob(layer) for role, layer in manifest.companions().items()}
    except OSError as error:
        raise ModelFileError(
            f"Cannot read Ollama's {name}: {error.filename}: {error.strerror}. Pull it again."
        ) from error
    return ModelEntry(name, path, source=name, owner="ollama", **details)


def _roots() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [expand(chosen)]
    usual = [*_chosen_in_app(), "~/.ollama/models", "/usr/share/ollama/.ollama/models"]
    return list(dict.fromkeys(map(expand, usual)))


def _chosen_in_app() -> list[str]:
    """The desktop app keeps its settings in a database, which `immutable` leaves untouched."""
    for database in filter(os.path.isfile, map(expand, _APP_DATABASES)):
        import sqlite3

        address = f"{database.as_uri()}?immutable=1"
        with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as settings:
            return [
                str(row[0]) for row in settings.execute("SELECT models FROM settings") if row[0]
            ]
    return []


def _suitability(listed: dict[str, Any]) -> tuple[bool, bool]:
    return listed.get("format", "gguf") == "gguf", listed.get("runner") == "llamacpp"


def _layer(layer: dict[str, Any]) -> Layer:
    digest = re.fullmatch(r"sha256:([0-9a-f]{64})", layer["digest"])  # it becomes part of a path
    if not digest:
        raise ValueError("not a SHA-256 digest")
    return Layer(layer["mediaType"].removeprefix(_LAYER_PREFIX), digest[1], int(layer["size"]))


def _parameters(options: dict[str, Any]) -> dict[str, Any]:
    """Those of Ollama's options that are valid settings here. `num_gpu` and the like are not.

    Team settings are dropped too: a manifest must not make this machine open a path or a URL.
    """
    parameters: dict[str, Any] = {}
    for option, value in options.items():
        change = {SETTING_NAMES.get(option, option): value}
        with suppress(SettingsError):
            Settings().updated(change)
            parameters |= change
    return teams.without_team(parameters)


def _context(options: dict[str, Any]) -> int | None:
    try:
        return LoadOptions(context=options.get("num_ctx")).context
    except SettingsError:
        return None


def _damaged(name: str, part: str) -> ModelFileError:
    return ModelFileError(f"The {part} of {name} is not valid. Pull it again, or use another tag.")
