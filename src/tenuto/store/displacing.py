"""Takes a name from a model, and first puts in the trash what would be lost with it."""

from pathlib import Path

from tenuto.core.errors import StorageError
from tenuto.core.events import Notice, Report
from tenuto.store import local
from tenuto.store.entry import ModelEntry
from tenuto.store.paused import PausedAnswers, who_needs
from tenuto.store.records import Records
from tenuto.store.references import parse_name
from tenuto.store.trash import KEEP_DAYS, Trash, digest


class Displacer:
    """For one command, whose notices go to `report`."""

    def __init__(
        self, records: Records, trash: Trash, paused: PausedAnswers, report: Report
    ) -> None:
        self._records, self._trash, self._paused, self._report = records, trash, paused, report

    def write(self, entry: ModelEntry) -> None:
        """Stores a record, in place of any that has its name."""
        former = self._records.former(entry.name)
        if not former or digest(former) == digest(entry):
            return self._records.write(entry)
        paused = self._paused.needing(former) if former.path != entry.path else 0
        is_update = _is_update(former, entry)
        way_back = ""
        if paused or not (is_update and _can_be_fetched(former)):
            if is_update:
                self._drop_earlier_versions(former)
            way_back = self._keep(former, paused, frees_weights=former.path != entry.path)
        self._records.write(entry)
        return self._report(Notice(f"This replaces the earlier {former.name}. {way_back}".strip()))

    def delete(self, name: str) -> bool:
        """Whether there was a record. A model that was only pulled is not kept."""
        former = self._records.former(name)  # refuses a newer format
        if not former:
            return self._trash.delete(name) | self._records.delete(name)
        paused, way_back = self._paused.needing(former), ""
        if paused or former.created or former.template:
            try:
                way_back = self._keep(former, paused, frees_weights=True)
            except StorageError as error:  # removing a model is the way out of a full disk
                way_back = f"{former.name} could not be put in the trash. {error}"
        deleted = self._records.delete(name)
        if way_back:
            self._report(Notice(way_back))
        return deleted

    def _keep(self, former: ModelEntry, paused: int, *, frees_weights: bool) -> str:
        """Returns what to tell the user."""
        with_weights = bool(paused) or not _can_be_fetched(former)
        kept = self._trash.add(former, with_weights=with_weights)
        text = (
            f"{former.name} as it was is kept for {KEEP_DAYS} days. "
            f"To get it back: `tenuto cp {kept} {former.name}`."
        )
        if paused:
            text += f" Do that before you resume: {who_needs(paused)} it."
        if with_weights and frees_weights and former.owner == "tenuto":
            text += f" To free its space: `tenuto rm {kept}`."
        return text

    def _drop_earlier_versions(self, former: ModelEntry) -> None:
        """A checkpoint that is run throughout its training would otherwise fill the disk."""
        for earlier, _ in list(self._trash.all()):
            if _is_update(earlier, former) and not self._paused.needing(earlier):
                self._trash.delete(earlier.name)


def _is_update(former: ModelEntry, entry: ModelEntry) -> bool:
    """Whether both were pulled in the same way from the same source."""
    ways = [(one.source, one.quant, one.template) for one in (former, entry)]
    return ways[0] == ways[1] and not (former.created or entry.created)


def _can_be_fetched(entry: ModelEntry) -> bool:
    """Not so an upload, a folder that has changed, or a URL, whose token may have expired."""
    if entry.owner != "tenuto" or parse_name(entry.source):
        return True
    try:
        return bool(entry.fingerprint) and entry.fingerprint == local.fingerprint(
            Path(entry.source)
        )
    except OSError:
        return False
