"""One small JSON file per name. Writing it is what makes a pull visible, so it comes last.

Names are compared without regard to case, as on the hub and in Ollama.
"""

import json
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from tenuto.errors import SettingsError, StorageError
from tenuto.events import Notice, Report, ignore
from tenuto.files import atomic_write, writing
from tenuto.messages import parse_messages
from tenuto.options import LoadOptions
from tenuto.settings import Settings
from tenuto.store.entry import ModelEntry

VERSION = 1


class NewerRecordError(StorageError):
    """A record is in a later format, and must be neither guessed at nor written over."""


class Records:
    def __init__(self, home: Path) -> None:
        self._home = home
        self._folder = home / "models"

    def read(self, name: str) -> ModelEntry | None:
        try:
            record = json.loads(self._path(name).read_bytes())
            if record["version"] > VERSION:
                raise NewerRecordError(
                    f"{name} was stored by a newer Tenuto (format {record['version']}; this one "
                    f"reads {VERSION}). Upgrade Tenuto, or set TENUTO_HOME to another folder."
                )
            return self._entry(record)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise StorageError(
                f"Cannot read {error.filename}: {error.strerror}. Check its permissions."
            ) from error
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise StorageError(
                f"The record of {name} is damaged. Run `tenuto rm {name}` and pull it again."
            ) from error

    def all(self, report: Report = ignore) -> Iterator[ModelEntry]:
        """Every record that can be read. The others are reported."""
        for path in sorted(self._folder.glob("*.json")):
            try:
                if entry := self.read(unquote(path.stem)):
                    yield entry
            except StorageError as error:
                report(Notice(str(error)))

    def write(self, entry: ModelEntry) -> None:
        # Relative to the home where it can be, so that the home can be moved or mounted elsewhere.
        path = entry.path.relative_to(self._home) if entry.owner == "tenuto" else entry.path
        record = {"version": VERSION, **vars(entry), "path": str(path)}
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(self._path(entry.name)) as file:
            file.write(json.dumps(record, indent=2).encode() + b"\n")

    def delete(self, name: str) -> bool:
        """Whether there was a record to delete."""
        path = self._path(name)
        with writing(path):
            existed = path.exists()
            path.unlink(missing_ok=True)
        return existed

    def mention(self, text: str) -> bool:
        """Whether any record holds `text`, also one that is damaged or in a later format."""
        try:
            return any(text.encode() in path.read_bytes() for path in self._folder.glob("*.json"))
        except OSError:
            return True

    def _path(self, name: str) -> Path:
        return self._folder / f"{quote(name.lower(), safe='')}.json"

    def _entry(self, record: dict[str, Any]) -> ModelEntry:
        known = {
            field.name: record[field.name] for field in fields(ModelEntry) if field.name in record
        }
        messages = tuple(dict(message) for message in record.get("messages", ()))
        known |= {"path": self._home / record["path"], "messages": messages}
        entry = ModelEntry(**known)
        texts = (entry.name, entry.source, entry.owner)
        optional = (entry.quant, entry.system, entry.template, entry.license, entry.parent)
        given = filter(None, (*optional, entry.team_file))
        if not all(isinstance(text, str) for text in (*texts, *given)):
            raise SettingsError("A field that must be text is not.")
        Settings().updated(dict(entry.parameters))
        if messages:
            parse_messages(messages)
        LoadOptions(context=entry.context)
        return entry
