"""A chat's state, and the file that `/save` keeps it in."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from tenuto.core import checks, files
from tenuto.core.errors import SettingsError, StorageError
from tenuto.core.messages import Message, parse_messages
from tenuto.core.settings import Settings
from tenuto.store.teams import without_credentials

FORMAT = "tenuto-chat"
VERSION = 2  # only for a chat with images


@dataclass
class ChatState:
    """`system` is None for the model's own. `settings` are only those that the user changed."""

    system: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    messages: tuple[Message, ...] = ()

    def save(self, name: str, model_name: str, *, force: bool = False) -> Path:
        """It replaces an earlier state of this chat, and with `force`, any other saved chat."""
        path = _path(name)
        if os.path.lexists(path):
            self._check_replaceable(path, name, force)
        if path.parent == _folder():
            with files.writing(path):
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        saved = {
            "format": FORMAT,
            "version": VERSION if any(message.images for message in self.messages) else 1,
            "model": model_name,
            "system": self.system,
            "settings": without_credentials(self.settings),
            "messages": [message.as_dict() for message in self.messages],
        }
        with files.atomic_write(path, private=True) as file:
            file.write(json.dumps(saved, indent=2, ensure_ascii=False).encode(errors="replace"))
        return path

    def _check_replaceable(self, path: Path, name: str, force: bool) -> None:
        try:
            _read(path)
        except StorageError:
            raise StorageError(
                f"{path} exists and is not a saved chat. Choose another name."
            ) from None
        with suppress(StorageError):  # it is damaged, or a newer Tenuto's
            if force or self._continues(self.load(name)):
                return
        raise StorageError(
            f"{path} holds another chat. Choose another name, or replace it: /save! {name}"
        )

    def _continues(self, saved: Self) -> bool:
        if saved.messages:
            return self.messages[: len(saved.messages)] == saved.messages
        has_settings = saved.settings.items() <= without_credentials(self.settings).items()
        return has_settings and saved.system in (None, self.system)

    @classmethod
    def load(cls, name: str) -> Self:
        path = _path(name)
        if not os.path.lexists(path):
            raise StorageError(f"There is no saved chat {name!r}. /load lists those there are.")
        saved = _read(path)
        if isinstance(version := saved.get("version"), int) and version > VERSION:
            raise StorageError(f"A newer Tenuto saved {path}. Upgrade Tenuto to load it.")
        system, changes, listed = map(saved.get, ("system", "settings", "messages"))
        try:
            checks.integer("version", version, 1, VERSION)
            if not isinstance(system, str | None):
                raise checks.invalid("system", system, "text or null")
            if not isinstance(changes, dict):
                raise checks.invalid("settings", changes, "an object")
            if not isinstance(listed, list):
                raise checks.invalid("messages", listed, "a list")
            Settings().updated(changes)
            return cls(system, changes, parse_messages(listed) if listed else ())
        except SettingsError as error:
            raise StorageError(f"{path} is damaged: {error} Mend it, or load another.") from error


def means_a_chat(name: str) -> bool:
    """And not a model, which /load takes too."""
    path = _path(name)
    is_model = path.suffix.lower() in (".gguf", ".toml") or os.path.isdir(path)  # noqa: PTH112
    return name.strip("'\"").lower().endswith(".json") or (os.path.lexists(path) and not is_model)


def saved_names() -> list[str]:
    return sorted(path.stem for path in _folder().glob("*.json"))


def _folder() -> Path:
    return files.home() / "chats"


def _path(name: str) -> Path:
    """A path that is dragged into a terminal comes with quotes."""
    if len(name) > 2 and name[0] in "'\"" and name[-1] == name[0]:
        name = name[1:-1]
    if not files.could_be_path(name):
        raise SettingsError(f"No file can be named {name!r:.80}. Choose another name.")
    if "/" in name or os.sep in name or name.lower().endswith(".json"):
        return files.expand(name)
    return _folder() / f"{files.file_name(name)}.json"


def _read(path: Path) -> dict[str, Any]:
    """The fields of a file that says that it is a saved chat."""
    try:
        saved = json.loads(files.read_text(path))
    except (ValueError, RecursionError) as error:
        raise StorageError(f"{path} is not JSON: {error}. Mend it, or load another.") from None
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise StorageError(f"{path} is not a saved chat. Give a file that /save wrote.")
    return saved
