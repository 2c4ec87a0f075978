"""One small JSON file per name. Writing it is what makes a pull visible, so it comes last.

Names are compared without regard to case, as on the hub and in Ollama.
"""

import itertools
import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, get_args
from urllib.parse import quote, unquote

from tenuto.core.errors import StorageError
from tenuto.core.events import Notice, Report, ignore
from tenuto.core.files import MALFORMED, atomic_write, could_be_path, file_name, writing
from tenuto.core.messages import parse_messages
from tenuto.core.options import LoadOptions
from tenuto.core.settings import Settings
from tenuto.core.urls import public
from tenuto.store.entry import ModelEntry, Owner

VERSION = 2  # only for a model with an adapter, which a reader of 1 would quietly leave out

_FILES = ("path", "projector", "adapter")
_TEXTS = (
    "quant", "system", "template", "license", "parent", "ollama_template", "renderer",
    "adapter_source",
)  # fmt: skip


class NewerRecordError(StorageError):
    """A record is in a later format, and must be neither guessed at nor written over."""


class Records:
    def __init__(self, home: Path, folder: str = "models") -> None:
        self._home = home
        self._folder = home / folder

    def read(self, name: str) -> ModelEntry | None:
        try:
            record = json.loads(self._path(name).read_bytes())
            if record["version"] > VERSION:
                raise NewerRecordError(
                    f"{name} was stored by a newer Tenuto (format {record['version']}; this one "
                    f"reads {VERSION}). Upgrade Tenuto, or set TENUTO_HOME to another folder."
                )
            return self._without_credentials(self._entry(record))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise _unreadable(error) from error
        except MALFORMED as error:
            raise StorageError(
                f"The record of {name} is damaged. Run `tenuto rm {name}` and pull it again."
            ) from error

    def former(self, name: str) -> ModelEntry | None:
        """Like `read`, for a record that is about to be replaced: a damaged one gives None."""
        try:
            return self.read(name)
        except NewerRecordError:
            raise
        except StorageError:
            return None

    def free_name(self, wanted: str, source: str, taken: Collection[str] = ()) -> str:
        """`wanted`, numbered if another source has that name: many files are model.gguf."""
        for number in itertools.count(1):
            name = wanted if number == 1 else f"{wanted}-{number}"
            holder = self.former(name)
            origin = holder and (holder.team_file if holder.created else holder.source)
            if (holder is None or origin == source) and name.lower() not in map(str.lower, taken):
                break
        return name

    def all(self, report: Report = ignore) -> Iterator[ModelEntry]:
        """Every record that can be read. The others are reported."""
        try:
            paths = self._paths()
        except OSError as error:
            report(Notice(str(_unreadable(error))))
            return
        for path in paths:
            try:
                if entry := self.read(unquote(path.stem)):
                    yield entry
            except StorageError as error:
                report(Notice(str(error)))

    def write(self, entry: ModelEntry) -> None:
        files = {name: self._portable(path) for name in _FILES if (path := getattr(entry, name))}
        if entry.owner != "tenuto":
            files["path"] = entry.path.as_posix()
        record = {"version": VERSION if entry.adapter else 1, **vars(entry), **files}
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(self._path(entry.name)) as file:
            file.write(json.dumps(record, indent=2).encode() + b"\n")

    def migrate(self) -> None:
        """Removes URL credentials from old records, which `read` does as a side effect."""
        if self.mention("://"):
            list(self.all())

    def written_at(self, name: str) -> float:
        return self._path(name).stat().st_mtime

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
            return any(text.encode() in path.read_bytes() for path in self._paths())
        except OSError:
            return True

    def _portable(self, path: Path) -> str:
        """Relative to the home where it can be, so that the home can be moved."""
        return (
            path.relative_to(self._home) if path.is_relative_to(self._home) else path
        ).as_posix()

    def _path(self, name: str) -> Path:
        return self._folder / file_name(f"{quote(name.lower(), safe='')}.json")

    def _paths(self) -> list[Path]:
        """Avoids `glob`: an unreadable folder would seem empty, and all weights unused."""
        try:
            paths = sorted(self._folder.iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [path for path in paths if path.suffix == ".json" and path.name[0] != "."]

    def _without_credentials(self, entry: ModelEntry) -> ModelEntry:
        """Earlier versions stored a URL whole. Such a record is written again when it is read."""
        if (source := public(entry.source)) != entry.source:
            entry = replace(entry, source=source)
            with suppress(StorageError):  # a home that is read-only must still open
                self.write(entry)
        return entry

    def _entry(self, record: dict[str, Any]) -> ModelEntry:
        known = {one.name: record[one.name] for one in fields(ModelEntry) if one.name in record}
        messages = parse_messages(record["messages"]) if record.get("messages") else ()
        known["messages"] = tuple(message.as_dict() for message in messages)
        known["path"] = self._home / record["path"]
        known |= {name: self._home / record[name] for name in _FILES if record.get(name)}
        entry = ModelEntry(**known)
        files = (str(getattr(entry, name)) for name in _FILES)
        places = (entry.name, entry.source, entry.team_file or "", *files)
        if not (
            all(isinstance(place, str) and could_be_path(place) for place in places)
            and all(isinstance(getattr(entry, name), str | None) for name in _TEXTS)
            and entry.owner in get_args(Owner)
        ):
            raise ValueError("a field has the wrong kind of value")
        Settings().updated({**entry.parameters})
        LoadOptions(context=entry.context)
        return entry


def _unreadable(error: OSError) -> StorageError:
    return StorageError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.")
