"""Models that were replaced or removed, kept for a week under names such as trash:pirate-3f9a1c07.

Such a name works wherever another does, so `cp` brings a model back and `rm` deletes it for good.
Each is an ordinary record. Its folder says whether it also keeps its weights from being deleted.
"""

import hashlib
import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tenuto.core.errors import StorageError
from tenuto.core.events import Report, ignore
from tenuto.core.files import delete_old_drafts
from tenuto.store.entry import ModelEntry
from tenuto.store.records import Records
from tenuto.store.references import name_from_file

KEEP_DAYS = 7

_PREFIX = "trash:"


class Trash:
    def __init__(self, home: Path) -> None:
        self._folder = home / "trash"
        self._with_weights = Records(home, "trash/with-weights")
        self._both = (self._with_weights, Records(home, "trash/without-weights"))

    def add(self, entry: ModelEntry, *, with_weights: bool) -> str:
        """Returns its name here, which is the same each time for the same model."""
        name = f"{_PREFIX}{name_from_file(entry.name)[:40]}-{digest(entry)[:8]}"
        with_weights = with_weights or bool(self._with_weights.former(name))
        keeping, other = self._both if with_weights else reversed(self._both)
        keeping.write(replace(entry, name=name))
        other.delete(name)
        return name

    def read(self, name: str) -> ModelEntry | None:
        if not name.lower().startswith(_PREFIX):
            return None
        return next(filter(None, (records.former(name) for records in self._both)), None)

    def all(self, report: Report = ignore) -> Iterator[tuple[ModelEntry, float]]:
        """Each with the time at which it expires."""
        for records in self._both:
            for entry in records.all(report):
                with suppress(FileNotFoundError):
                    yield entry, records.written_at(entry.name) + KEEP_DAYS * 86400

    def delete(self, name: str) -> bool:
        """Whether it was here."""
        return name.lower().startswith(_PREFIX) and sum(one.delete(name) for one in self._both) > 0

    def keeps(self, key: str) -> bool:
        """Whether the weights with this key must stay."""
        return self._with_weights.mention(key)

    def expire(self, is_needed: Callable[[ModelEntry], object]) -> None:
        for folder in self._folder.glob("with*-weights"):
            delete_old_drafts(folder)
        for entry, expires in list(self.all()):
            if expires < time.time() and not is_needed(entry):
                with suppress(StorageError):
                    self.delete(entry.name)


def digest(entry: ModelEntry) -> str:
    """The same for two entries that differ only in their names."""
    fields = json.dumps(vars(entry) | {"name": ""}, default=str, sort_keys=True)
    return hashlib.sha256(fields.encode()).hexdigest()
