"""Which stored models are needed to resume the paused answers."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from tenuto.core.errors import StorageError
from tenuto.core.events import ignore
from tenuto.core.urls import public
from tenuto.store.entry import ModelEntry
from tenuto.store.records import Records
from tenuto.store.references import parse_name

if TYPE_CHECKING:
    from tenuto.engine.saving.file import Saved


class NeededError(StorageError):
    """A model was not removed, since paused answers need it."""


class PausedAnswers:
    """Reads the paused answers at most once. `ask_server` lists the model of each on a server."""

    def __init__(self, records: Records, ask_server: Callable[[], Iterable[str]]) -> None:
        self._records, self._ask_server = records, ask_server

    def needing(self, entry: ModelEntry) -> int:
        """How many paused answers would lose their weights or a model's name without `entry`.

        A saved answer finds its weights under any name, so only their last name is needed.
        """
        others = (one for one in self._records.all() if one.name.lower() != entry.name.lower())
        is_last = bool(self._on_disk) and all(one.path != entry.path for one in others)
        on_disk = sum(
            (is_last and saved.origin.path == str(entry.path))
            or saved.origin.adapter_path == str(entry.adapter)
            or ((is_last or entry.created) and _leads_to(saved.origin.name, entry))
            or any(_leads_to(partner, entry) for partner in saved.origin.partners)
            or any(_leads_to(partner, entry) for partner in saved.sequence.settings.partners)
            for saved in self._on_disk
        )
        return max(on_disk, sum(_leads_to(model, entry) for model in self._on_server))

    def check_unneeded(self, entry: ModelEntry) -> None:
        if count := self.needing(entry):
            raise NeededError(
                f"{entry.name} was not removed: {who_needs(count)} it. "
                "Resume or cancel what is paused first (`tenuto ps --generations`, or in Python "
                "`tenuto.paused()`)."
            )

    @cached_property
    def _on_server(self) -> list[str]:
        return list(self._ask_server())

    @cached_property
    def _on_disk(self) -> "list[Saved]":
        from tenuto.engine.saving import paused_store  # it is slow to import

        with suppress(OSError):
            return paused_store.list_paused(ignore)
        return []


def who_needs(count: int) -> str:
    return "a paused answer needs" if count == 1 else f"{count} paused answers need"


def _leads_to(reference: str, entry: ModelEntry) -> bool:
    if name := parse_name(reference):
        return str(name).lower() == entry.name.lower()
    return entry.owner == "tenuto" and not entry.created and public(reference) == entry.source
