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
from tenuto.store import local
from tenuto.store.entry import ModelEntry
from tenuto.store.paused import PausedAnswers, who_needs
from tenuto.store.records import Records
from tenuto.store.references import name_from_file, parse_name

KEEP_DAYS = 7

_PREFIX = "trash:"


class Trash:
    def __init__(self, home: Path) -> None:
        self._folder = home / "trash"
        self._with_weights = Records(home, "trash/with-weights")
        self._both = (self._with_weights, Records(home, "trash/without-weights"))

    def add_replaced(self, former: ModelEntry, entry: ModelEntry, paused: PausedAnswers) -> str:
        """Keeps `former` unless `entry` only updates it. Returns how to restore it, if kept."""
        frees_weights = (former.path, former.adapter) != (entry.path, entry.adapter)
        needed_by = paused.needing(former) if frees_weights else 0
        if _is_update(former, entry):
            if not needed_by and _can_be_fetched(former):
                return ""
            # Keep one version only: a checkpoint that is run as it trains would fill the disk.
            for earlier, _ in list(self.all()):
                if _is_update(earlier, former) and not paused.needing(earlier):
                    self.delete(earlier.name)
        return self._add(former, needed_by, frees_weights=frees_weights)

    def add_removed(self, former: ModelEntry, paused: PausedAnswers) -> str:
        """Keeps `former` unless it was only pulled. Returns how to restore it, if kept."""
        needed_by = paused.needing(former)
        if not (needed_by or former.created or former.template):
            return ""
        try:
            return self._add(former, needed_by, frees_weights=True)
        except StorageError as error:  # removing a model is the way out of a full disk
            return f"{former.name} could not be put in the trash. {error}"

    def read(self, name: str) -> ModelEntry | None:
        if not name.lower().startswith(_PREFIX):
            return None
        return next(filter(None, (records.former(name) for records in self._both)), None)

    def all(self, report: Report = ignore) -> Iterator[tuple[ModelEntry, float]]:
        """Each model in the trash, with the time at which it expires."""
        for records in self._both:
            for entry in records.all(report):
                with suppress(FileNotFoundError):
                    yield entry, records.written_at(entry.name) + KEEP_DAYS * 86400

    def delete(self, name: str) -> bool:
        """Deletes a model for good. Returns whether it was in the trash."""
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

    def _add(self, entry: ModelEntry, needed_by: int, *, frees_weights: bool) -> str:
        """`needed_by` counts the paused answers that need the model."""
        name = f"{_PREFIX}{name_from_file(entry.name)[:40]}-{digest(entry)[:8]}"
        with_weights = bool(needed_by) or not _can_be_fetched(entry)
        keeps_weights = with_weights or self._with_weights.former(name)
        target, other = self._both if keeps_weights else reversed(self._both)
        target.write(replace(entry, name=name))
        other.delete(name)
        text = (
            f"{entry.name} as it was is kept for {KEEP_DAYS} days. "
            f"To get it back: `tenuto cp {name} {entry.name}`."
        )
        if needed_by:
            text += f" Do that before you resume: {who_needs(needed_by)} it."
        if with_weights and frees_weights and entry.owner == "tenuto":
            text += f" To free its space: `tenuto rm {name}`."
        return text


def digest(entry: ModelEntry) -> str:
    """A hash of an entry, without its name."""
    fields = json.dumps(vars(entry) | {"name": ""}, default=str, sort_keys=True)
    return hashlib.sha256(fields.encode()).hexdigest()


def _is_update(former: ModelEntry, entry: ModelEntry) -> bool:
    """Whether both were pulled in the same way from the same source."""
    if former.adapter_source:
        return (former.adapter_source, former.path) == (entry.adapter_source, entry.path)
    ways = [(one.source, one.quant, one.template) for one in (former, entry)]
    return ways[0] == ways[1] and not (former.created or entry.created)


def _can_be_fetched(entry: ModelEntry) -> bool:
    """Not so an upload, a folder that has changed, or a URL, whose token may have expired."""
    if entry.adapter and entry.created:
        return False
    if entry.owner != "tenuto" or parse_name(entry.source):
        return True
    try:
        return bool(entry.fingerprint) and entry.fingerprint == local.fingerprint(
            Path(entry.source)
        )
    except OSError:
        return False
