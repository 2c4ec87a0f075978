"""Gets the weights of one model, and then writes its record while they cannot be swept."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from tenuto.core.errors import DownloadError, ModelNotFoundError, SettingsError, TenutoError
from tenuto.core.events import Notice, Report
from tenuto.store import local, teams
from tenuto.store.definition import Definition
from tenuto.store.displacing import Displacer
from tenuto.store.entry import OTHER_PROGRAMS, ModelEntry
from tenuto.store.finder import Finder
from tenuto.store.matching import has_quantization
from tenuto.store.records import Records
from tenuto.store.references import Name, Reference, check_host
from tenuto.store.sources import default_name, fixed_quantization, recipe_for, source_of
from tenuto.store.weights import Recipe, StoredWeights, is_whole

_UPLOADED = "an upload"  # in place of a source


class Keeper:
    """For one command, whose notices and progress go to `report`."""

    def __init__(
        self,
        finder: Finder,
        records: Records,
        weights: StoredWeights,
        displacer: Displacer,
        report: Report,
    ) -> None:
        self._finder = finder
        self._records = records
        self._weights = weights
        self._displacer = displacer
        self._report = report

    def pull(
        self, reference: Reference, quant: str | None, name: str | None, template: str | None
    ) -> ModelEntry:
        entry = self._reusable(reference, quant, changed=bool(name or template))
        if entry and isinstance(reference, Path):
            name = name or self._records.free_name(entry.name, entry.source)
        entry = entry and self._adopt(entry, name, template)
        return entry or self._fetch(reference, quant, name, template)

    def keep(self, entry: ModelEntry) -> ModelEntry | None:
        """Stores a model whose weights are here. None if they were removed just now."""
        with self._weights.hold(entry.path, self._report):
            return self._save(entry) if entry.path.exists() else None

    def forget(self, name: str) -> bool:
        """Whether there was such a name."""
        return self._displacer.delete(name)

    def fetch_again(self, entry: ModelEntry) -> ModelEntry:
        """Stores a model from the trash whose weights were not kept."""
        with self._made(source_of(entry), entry.quant, entry.name) as made:
            return self._save(replace(entry, path=made.path, owner=made.owner))

    def derive(
        self,
        name: str,
        base: Reference,
        found: ModelEntry | None,
        definition: Definition,
        quant: str | None,
    ) -> ModelEntry:
        """`found` is `base`, if that is here. Another quantization leaves it as it is."""
        if not found and not quant and isinstance(base, Name):
            found = self._fetch(base, None, None, None)
        if found and isinstance(base, Name):
            found = replace(found, parent=found.name)
        if found and (not quant or has_quantization(found, quant)):
            if entry := self.keep(definition.applied(found, name)):
                return entry
            raise self._finder.not_here(found.name)
        if found and (found.owner != "tenuto" or found.source == _UPLOADED):
            raise fixed_quantization(found.name)
        if not found and self._finder.names_only:
            check_host(base)
        with self._made(source_of(found, base) if found else base, quant, name) as made:
            entry = replace(found, path=made.path, quant=quant) if found else made
            return self._save(definition.applied(entry, name))

    def from_upload(
        self, name: str, recipe: Recipe, definition: Definition, quant: str | None
    ) -> ModelEntry:
        with self._weights.provide(recipe, name, self._report) as path:
            entry = ModelEntry(name, path, _UPLOADED, quant=quant)
            if quant and not has_quantization(entry, quant):
                raise fixed_quantization("A GGUF file")
            return self._save(definition.applied(entry, name))

    def _reusable(
        self, reference: Reference, quant: str | None, changed: bool
    ) -> ModelEntry | None:
        """What a pull can use as it is, without asking its source for news."""
        entry = local.file_entry(reference, quant) if isinstance(reference, Path) else None
        with suppress(TenutoError):  # whatever is wrong with the stored copy, the pull replaces it
            entry = entry or self._finder.locate(reference)
        if entry is None or not is_whole(entry.path):
            return None
        if quant and not has_quantization(entry, quant):
            if entry.owner == "user":
                raise fixed_quantization(entry.source)
            return None
        return entry if changed or quant or entry.created or entry.owner != "tenuto" else None

    def _adopt(
        self, entry: ModelEntry, name: str | None, template: str | None
    ) -> ModelEntry | None:
        if program := OTHER_PROGRAMS.get(entry.owner):
            self._report(Notice(f"{entry.name} is used where it is, in {program}'s store."))
        if not (name or template):
            return entry
        template = template or entry.template
        return self.keep(replace(entry, name=name or entry.name, template=template))

    def _fetch(
        self, reference: Reference, quant: str | None, name: str | None, template: str | None
    ) -> ModelEntry:
        own_name = str(reference)
        if not isinstance(reference, Name):
            own_name = self._records.free_name(default_name(reference), str(reference))
        if former := self._records.former(own_name):  # a chosen name leads on to its source
            if former.created:
                lost = "" if is_whole(former.path) else f", and {former.path} is gone or damaged"
                raise SettingsError(
                    f"{former.name} was created, not pulled{lost}. Create it again."
                )
            own_name, quant = former.name, quant or former.quant
            template = template or former.template
            reference = source_of(former, reference)
        elif self._finder.names_only:
            check_host(reference)
        try:
            with self._made(reference, quant, name or own_name) as entry:
                return self._save(replace(entry, template=template))
        except (ModelNotFoundError, DownloadError) as error:
            if not former and isinstance(reference, Name):
                error.args = (f"{error}{self._finder.suggestion(own_name)}",)
            raise

    @contextmanager
    def _made(self, source: Reference, quant: str | None, name: str) -> Iterator[ModelEntry]:
        """The model as its source has it. Its weights are safe during the block."""
        with (
            recipe_for(source, quant, self._report) as recipe,
            self._weights.provide(recipe, name, self._report) as path,
        ):
            yield ModelEntry(name, path, str(source), quant=quant, **recipe.details)

    def _save(self, entry: ModelEntry) -> ModelEntry:
        teams.check_name(entry.name, teams.needs(entry.parameters))
        self._displacer.write(entry)
        return entry
