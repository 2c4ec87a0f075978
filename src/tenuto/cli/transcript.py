"""A chat's state, and the file that `/save` keeps it in."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from tenuto.core import checks
from tenuto.core.errors import SettingsError, StorageError
from tenuto.core.files import (
    atomic_write,
    could_be_path,
    expand,
    file_name,
    home,
    read_text,
    writing,
)
from tenuto.core.messages import Message, parse_messages
from tenuto.core.settings import Settings
from tenuto.store.teams import without_credentials

FORMAT = "tenuto-chat"
VERSION = 1


@dataclass
class ChatState:
    """`system` is None for the model's own. `settings` are only those that the user changed."""

    system: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    messages: tuple[Message, ...] = ()

    def save(self, name: str, model_name: str, *, force: bool = False) -> Path:
        """It replaces an earlier state of this chat, and with `force`, any other saved chat."""
        path = _path(name)
        if os.path.lexists(path) and not _is_chat(path):
            raise StorageError(f"{path} exists and is not a saved chat. Choose another name.")
        if os.path.lexists(path) and not (force or self._continues(name)):
            raise StorageError(
                f"{path} holds another chat. Choose another name, or replace it: /save! {name}"
            )
        if path.parent == _folder():
            with writing(path):
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        saved = {
            "format": FORMAT,
            "version": VERSION,
            "model": model_name,
            "system": self.system,
            "settings": without_credentials(self.settings),
            "messages": [message.as_dict() for message in self.messages],
        }
        with atomic_write(path, private=True) as file:
            file.write(json.dumps(saved, indent=2, ensure_ascii=False).encode(errors="replace"))
        return path

    def _continues(self, name: str) -> bool:
        try:
            saved = self.load(name)
        except StorageError:  # it is damaged, or a newer Tenuto's
            return False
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
        try:
            return cls._from_fields(saved)
        except SettingsError as error:
            raise StorageError(f"{path} is damaged: {error} Mend it, or load another.") from error

    @classmethod
    def _from_fields(cls, saved: dict[str, Any]) -> Self:
        checks.integer("version", saved.get("version"), 1, VERSION)
        system, changes, listed = map(saved.get, ("system", "settings", "messages"))
        if not isinstance(system, str | None):
            raise checks.invalid("system", system, "text or null")
        if not isinstance(changes, dict):
            raise checks.invalid("settings", changes, "an object")
        if not isinstance(listed, list):
            raise checks.invalid("messages", listed, "a list")
        Settings().updated(changes)
        return cls(system, changes, parse_messages(listed) if listed else ())


def saved_names() -> list[str]:
    return sorted(path.stem for path in _folder().glob("*.json"))


def _folder() -> Path:
    return home() / "chats"


def _path(name: str) -> Path:
    """A path that is dragged into a terminal comes with quotes."""
    if len(name) > 2 and name[0] in "'\"" and name[-1] == name[0]:
        name = name[1:-1]
    if not could_be_path(name):
        raise SettingsError(f"No file can be named {name!r:.80}. Choose another name.")
    if "/" in name or os.sep in name or name.lower().endswith(".json"):
        return expand(name)
    return _folder() / f"{file_name(name)}.json"


def _read(path: Path) -> dict[str, Any]:
    """The fields of a file that says that it is a saved chat."""
    try:
        saved = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StorageError(f"{path} is not JSON: {error}. Mend it, or load another.") from None
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise StorageError(f"{path} is not a saved chat. Give a file that /save wrote.")
    return saved


def _is_chat(path: Path) -> bool:
    try:
        return bool(_read(path))
    except StorageError:
        return False
