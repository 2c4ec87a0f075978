"""Gets one model or adapter into the store: its weights first, and then the record that names them.

`Store` builds teams, copies and removal on these steps. None of them calls back into it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from tenuto.core import files
from tenuto.core.errors import DownloadError, ModelNotFoundError, SettingsError, TenutoError
from tenuto.core.events import Notice, Report, ignore
from tenuto.core.files import StrPath
from tenuto.core.urls import public
from tenuto.formats.adapter import check_fits
from tenuto.formats.header import read_header
from tenuto.store import local, teams
from tenuto.store.adapters import adapter_recipe
from tenuto.store.blobs import Blobs
from tenuto.store.builds import has_quantization
from tenuto.store.definition import Definition
from tenuto.store.entry import OTHER_PROGRAMS, ModelEntry
from tenuto.store.finder import Finder
from tenuto.store.paused import PausedAnswers
from tenuto.store.references import Name, Reference, check_host, default_name, name_from_file
from tenuto.store.sources import fixed_quantization, recipe_for, source_of
from tenuto.store.trash import digest
from tenuto.store.weights import StoredWeights, is_whole


class Puller(Finder):
    """The part of a `Store` that writes one model.

    `names_only` is for references that strangers send: none can then reach a file or a host.
    `paused_on_server` gives the model of each answer that a server has paused. Those on disk are
    found without it.
    """

    def __init__(
        self,
        home: Path | None = None,
        *,
        names_only: bool = False,
        paused_on_server: Callable[[], Iterable[str]] = tuple,
    ) -> None:
        self.home = files.expand(home) if home else files.home()
        super().__init__(self.home, names_only)
        self.blobs = Blobs(self.home)
        self._weights = StoredWeights(self.home)
        self._paused_on_server = paused_on_server

    def adapted(self, base: ModelEntry, ref: StrPath, report: Report = ignore) -> ModelEntry:
        """`base` with a LoRA adapter. That is stored under a name, so that its file is kept."""
        reference = self._parse(ref)
        source, records = public(str(reference)), list(self._records.all())
        same = (one for one in records if (one.adapter_source, one.path) == (source, base.path))
        if (stored := next(same, None)) and not isinstance(reference, Path):
            return replace(base, name=stored.name, adapter=stored.adapter)
        own = (one for one in records if (one.adapter, one.path) == (reference, base.path))
        if owner := next(own, None):  # as a saved generation names it
            return replace(base, name=owner.name, adapter=owner.adapter)
        wanted = (
            default_name(reference) if not isinstance(reference, Name) else name_from_file(source)
        )
        name = stored.name if stored else self._records.free_name(wanted, "")
        made = replace(Definition().applied(base, name), parent=base.name, adapter_source=source)
        made = replace(made, parameters=teams.without_team(base.parameters))
        with (
            self._changing(),
            self._weights.hold(base.path, report),
            self._adapter(ref, made, report) as path,
        ):
            if (made := replace(made, adapter=path)) != stored:
                self._save(made, report)
        return replace(base, name=name, adapter=path)

    def _paused(self) -> PausedAnswers:
        return PausedAnswers(self._records, self._paused_on_server)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Cleans up afterwards, even after a failure, whose cause may be a full disk."""
        try:
            yield
        finally:
            self._records.migrate()
            self.trash.expire(self._paused().needing)
            # In this order, since a model enters the trash before it loses its record.
            self._weights.sweep(lambda key: self._records.mention(key) or self.trash.keeps(key))
            self.blobs.sweep()

    def _reuse(
        self,
        reference: Reference,
        quant: str | None,
        name: str | None,
        template: str | None,
        report: Report,
    ) -> ModelEntry | None:
        """Pulls a model that is here as it is. None if its source has to be asked."""
        entry = local.file_entry(reference, quant) if isinstance(reference, Path) else None
        with suppress(TenutoError):  # whatever is wrong with the stored copy, the pull replaces it
            entry = entry or self._locate(reference)
        if entry is None or not is_whole(entry.path):
            return None
        if quant and not has_quantization(entry.path, quant):
            if entry.owner == "user":
                raise fixed_quantization(entry.source)
            return None
        if entry.owner == "tenuto" and not (name or template or quant or entry.created):
            return None  # a plain pull looks for an update
        if isinstance(reference, Path):
            name = name or self._records.free_name(entry.name, entry.source)
        if program := OTHER_PROGRAMS.get(entry.owner):
            report(Notice(f"{entry.name} is used where it is, in {program}'s store."))
        if not (name or template):
            return entry
        changed = replace(entry, name=name or entry.name, template=template or entry.template)
        return self._add(changed, report)

    def _fetch(
        self,
        reference: Reference,
        report: Report,
        quant: str | None = None,
        name: str | None = None,
        template: str | None = None,
    ) -> ModelEntry:
        own_name = str(reference)
        if not isinstance(reference, Name):
            own_name = self._records.free_name(default_name(reference), str(reference))
        if former := self._records.former(own_name):  # a stored name is pulled from its source
            if former.created:
                lost = "" if is_whole(former.path) else f", and {former.path} is gone or damaged"
                raise SettingsError(
                    f"{former.name} was created, not pulled{lost}. Create it again."
                )
            own_name, quant = former.name, quant or former.quant
            template = template or former.template
            reference = source_of(former, reference)
        elif self._names_only:
            check_host(reference)
        try:
            with self._provide(reference, quant, name or own_name, report) as entry:
                return self._save(replace(entry, template=template), report)
        except (ModelNotFoundError, DownloadError) as error:
            if not former and isinstance(reference, Name):
                error.args = (f"{error}{self._suggestion(own_name)}",)
            raise

    @contextmanager
    def _provide(
        self, source: Reference, quant: str | None, name: str, report: Report
    ) -> Iterator[ModelEntry]:
        """Downloads or converts a model. Its weights cannot be deleted during the block."""
        with (
            recipe_for(source, quant, report) as recipe,
            self._weights.provide_all(recipe, name, report) as files,
        ):
            yield ModelEntry(name, source=str(source), quant=quant, **recipe.details, **files)

    @contextmanager
    def _adapter(
        self, given: StrPath | Mapping[str, str], base: ModelEntry, report: Report
    ) -> Iterator[Path]:
        """Likewise an adapter for `base`, which takes the place of any that it has."""
        header = read_header(base.path)
        with ExitStack() as held:
            if isinstance(given, Mapping):
                recipe = self.blobs.adapter_recipe(given, header)
            else:
                recipe = held.enter_context(adapter_recipe(self._parse(given), header, report))
            path = held.enter_context(self._weights.provide(recipe, base.name, report))
            check_fits(read_header(path), header)
            yield path

    def _add(self, entry: ModelEntry, report: Report) -> ModelEntry | None:
        """Stores a model whose weights are here. None if they were removed just now."""
        with self._weights.hold(entry.path, report):
            return self._save(entry, report) if entry.path.exists() else None

    def _save(self, entry: ModelEntry, report: Report) -> ModelEntry:
        """Writes the record. The caller keeps the weights locked until then."""
        teams.check_name(entry.name, teams.needs(entry.parameters))
        former, notice = self._records.former(entry.name), ""
        if former and digest(former) != digest(entry):
            way_back = self.trash.add_replaced(former, entry, self._paused())
            notice = f"This replaces the earlier {former.name}. {way_back}".strip()
        self._records.write(entry)
        if notice:
            report(Notice(notice))
        return entry
