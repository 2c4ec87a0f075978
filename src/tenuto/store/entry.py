"""A model that is on this machine."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from tenuto.core.errors import ModelNotFoundError

Owner: TypeAlias = Literal["tenuto", "user", "ollama", "lmstudio"]
OTHER_PROGRAMS = {"ollama": "Ollama", "lmstudio": "LM Studio"}

# Device, inode and time of change. Names that lead to the same file share one copy of the weights.
FileKey: TypeAlias = tuple[int, int, int]


@dataclass(frozen=True)
class ModelEntry:
    name: str
    path: Path  # the GGUF, or its first shard
    source: str  # the reference that it was pulled from
    owner: Owner = "tenuto"  # whose file it is; only Tenuto's own are ever deleted
    quant: str | None = None  # what `pull` was asked for; the header says what the file is
    fingerprint: str | None = None  # of the folder that it was converted from
    system: str | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)  # changes to `Settings`
    context: int | None = None
    template: str | None = None  # the user's, in Jinja or Go
    ollama_template: str | None = None  # its manifest's, in Go
    renderer: str | None = None  # Ollama's name for a prompt format that it has as code
    messages: tuple[Mapping[str, Any], ...] = ()  # that go before every chat
    license: str | None = None
    created: bool = False  # made by the user, so a pull must not replace it
    parent: str | None = None  # the name of the model that it was created from
    team_file: str | None = None  # the path of the file that made a team of it
    projector: Path | None = None  # the GGUF of its image encoder, unless that is inside `path`
    adapter: Path | None = None  # a LoRA adapter's GGUF
    adapter_source: str | None = None  # set if the model was only made for a load of that


@dataclass(frozen=True, slots=True)
class StoredModel:
    """A model, and its file as it was found. Once loaded, it does not need the file to stay."""

    entry: ModelEntry = field(hash=False)
    key: FileKey

    @classmethod
    def of(cls, entry: ModelEntry) -> "StoredModel":
        try:
            stat = entry.path.stat()
        except OSError as error:
            raise ModelNotFoundError(f"The file of {entry.name} is gone. Pull it again.") from error
        return cls(entry, (stat.st_dev, stat.st_ino, stat.st_mtime_ns))

    @property
    def is_current(self) -> bool:
        with suppress(ModelNotFoundError):
            return StoredModel.of(self.entry).key == self.key
        return False
