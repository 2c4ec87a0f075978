"""A chat's state, and the file that `/save` keeps it in."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from tenuto.errors import SettingsError, StorageError
from tenuto.files import atomic_write, expand, home, read_text, writing
from tenuto.messages import Message, parse_messages
from tenuto.settings import Settings

FORMAT = "tenuto-chat"
VERSION = 1


@dataclass
class Transcript:
    """`system` is None for the model's own. `settings` are only those that the user changed."""

    system: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    messages: tuple[Message, ...] = ()

    def save(self, name: str, model_name: str) -> Path:
        path = _path(name)
        if os.path.lexists(path) and not _read(path):
            raise StorageError(f"{path} exists and is not a saved chat. Choose another name.")
        if path.parent == _folder():
            with writing(path):
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        saved = {
            "format": FORMAT,
            "version": VERSION,
            "model": model_name,
            "system": self.system,
            "settings": self.settings,
            "messages": [message.as_dict() for message in self.messages],
        }
        with atomic_write(path, private=True) as file:
            file.write(json.dumps(saved, indent=2, ensure_ascii=False).encode(errors="replace"))
        return path

    @classmethod
    def load(cls, name: str) -> Self:
        path = _path(name)
        if not os.path.lexists(path):
            raise StorageError(f"There is no saved chat {name!r}. /load lists those there are.")
        match _read(path):
            case {"version": int(version)} if version > VERSION:
                raise StorageError(f"A newer Tenuto saved {path}. Upgrade Tenuto to load it.")
            case {
                "system": str() | None as system,
                "settings": dict(changes),
                "messages": [*listed],
            }:
                with suppress(SettingsError):
                    Settings().updated(changes)
                    return cls(system, changes, parse_messages(listed) if listed else ())
        raise StorageError(f"{path} is not a saved chat, or is damaged. Load another.")


def saved_names() -> list[str]:
    return sorted(path.stem for path in _folder().glob("*.json"))


def _folder() -> Path:
    return home() / "chats"


def _path(name: str) -> Path:
    return expand(name) if os.sep in name or name.endswith(".json") else _folder() / f"{name}.json"


def _read(path: Path) -> dict[str, Any] | None:
    """The file's fields, if it says that it is a saved chat."""
    try:
        saved = json.loads(read_text(path))
    except (ValueError, RecursionError):
        return None
    return saved if isinstance(saved, dict) and saved.get("format") == FORMAT else None
