"""`Store`: finds, pulls, creates, copies and removes the models on this machine.

Finding a model that is here reads a few small files. What downloads or converts is imported only
when it is needed, because every start of the program passes through this module.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tenuto.core import files
from tenuto.core.errors import (
    DownloadError,
    IsAdapterError,
    ModelNotFoundError,
    SettingsError,
    StorageError,
    TenutoError,
)
from tenuto.core.events import Notice, Report, ignore
from tenuto.core.files import StrPath
from tenuto.core.team import Team
from tenuto.core.urls import public
from tenuto.engine.prompts import folder as prompts
from tenuto.formats.adapter import check_fits, is_adapter
from tenuto.formats.header import read_header
from tenuto.store import local, teams
from tenuto.store.adapters import adapter_recipe
from tenuto.store.blobs import Blobs
from tenuto.store.builds import has_quantization
from tenuto.store.definition import Definition
from tenuto.store.entry import OTHER_PROGRAMS, ModelEntry
from tenuto.store.finder import Finder
from tenuto.store.paused import PausedAnswers
from tenuto.store.references import (
    Name,
    Reference,
    check_host,
    checked_name,
    default_name,
    is_team_file,
    name_from_file,
    parse_name,
)
from tenuto.store.sources import fixed_quantization, recipe_for, source_of
from tenuto.store.team_file import read_team
from tenuto.store.trash import digest
from tenuto.store.weights import StoredWeights, is_whole

_UPLOADED = "an upload"  # the `source` of a model that was uploaded


class Store(Finder):
    """The state is all on disk, so any number of threads and processes may share one home.

    A model that loses its name goes to the `trash`, and a notice says how to get it back.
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

    def resolve(self, ref: StrPath, report: Report = ignore) -> ModelEntry:
        """The model, pulled first if it is not here. For a team, only the main model is pulled."""
        if is_team_file(path := self._parse(ref)):
            team = read_team(path)
            return teams.from_file(self.resolve(team.model, report), team.settings, path)
        return self.find(ref) or self.pull(ref, report=report)

    def resolve_team(
        self, team: Team, report: Report = ignore, name: str | None = None
    ) -> ModelEntry:
        """Like `resolve`, for a `Team`. The entry holds live objects, so it cannot be stored."""
        main = self.resolve(team.model, report)
        return teams.team_entry(main, team.settings, name or main.name)

    def pull(
        self,
        ref: StrPath,
        *,
        quant: str | None = None,
        name: str | None = None,
        template: str | None = None,
        report: Report = ignore,
    ) -> ModelEntry:
        """Downloads, converts or registers a model or a team, or brings it up to date.

        It is stored as `name`, in place of whatever had that name. `template` is Jinja source.
        A model keeps its quantization and template until a pull asks for others.
        """
        name = None if name is None else self._checked_name(name)
        reference = self._parse(ref)
        if not (name or quant or template) and (team := self._team_with_file(reference)):
            name, reference = team
        if not is_team_file(reference):
            with self._changing():
                entry = self._reuse(reference, quant, name, template, report)
                return entry or self._fetch(reference, report, quant, name, template)
        if quant or template:
            raise SettingsError(
                "--quant and --template are for one model. Pull that one with them, and then "
                "the team without."
            )
        return self._pull_team(reference, name, report)

    def copy(self, ref: StrPath, name: str, report: Report = ignore) -> ModelEntry:
        """Gives a model that is here a second name, or takes one out of the trash."""
        name, entry = self._checked_name(name), self.find(ref)
        if entry and is_team_file(path := self._parse(ref)):
            return self._pull_team(path, name, report)
        with self._changing():
            copied = entry and self._add(replace(entry, name=name), report)
            if trashed := self.trash.read(str(ref)):
                if not copied:  # its weights were not kept
                    with self._provide(source_of(trashed), trashed.quant, name, report) as made:
                        again = replace(_with_files_of(made, trashed), name=name, owner=made.owner)
                        copied = self._save(again, report)
                self.trash.delete(trashed.name)
        if not copied:
            raise self.not_here(ref)
        return copied

    def create(
        self,
        name: str,
        base: StrPath | Mapping[str, str],
        definition: Definition,
        *,
        quant: str | None = None,
        report: Report = ignore,
    ) -> ModelEntry:
        """Stores `base` with `definition` as `name`, in place of whatever had that name.

        `base` is a model, which is pulled if need be, or the digests in `blobs` of files by name.
        """
        name, definition = self._checked_name(name), definition.checked(report)
        main = None if isinstance(base, Mapping) else base
        parameters = self._with_stored_names(definition.parameters, main, report)
        definition = replace(definition, parameters=parameters)
        with self._changing(), ExitStack() as held:
            entry = definition.applied(
                held.enter_context(self._base(base, name, quant, report)), name
            )
            if definition.adapter:
                adapter = self._adapter(definition.adapter, entry, report)
                entry = replace(entry, adapter=held.enter_context(adapter))
            self._save(entry, report)
        for uploads in (base, definition.adapter):
            if isinstance(uploads, Mapping):
                self.blobs.discard_stored(uploads)
        return entry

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

    def partner(self, main: ModelEntry, ref: StrPath, report: Report = ignore) -> ModelEntry:
        """Like `resolve`, for a team's other model. An adapter is applied to the `main` one."""
        try:
            return _unless_adapter(self.resolve(ref, report))
        except IsAdapterError:
            return self.adapted(main, ref, report)

    def remove(self, ref: StrPath, report: Report = ignore, *, force: bool = False) -> None:
        """Forgets a name, and deletes its weights if they are Tenuto's and have no other name.

        A model that paused answers need is refused, or with `force`, goes to the trash whole.
        """
        if not force:
            self.check_removable(ref)
        removed = False
        with self._changing():
            for name in self._names_of(ref):
                removed |= self._forget(name, report) | self._weights.discard_partial(name)
        if not removed:
            raise self._not_removed(ref)

    def check_removable(self, ref: StrPath) -> None:
        """Raises if `remove` would refuse it for the sake of paused answers."""
        answers = self._paused()
        for name in self._names_of(ref):
            if entry := self._records.former(name) or self.trash.read(name):
                answers.check_unneeded(entry)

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
    def _base(
        self, given: StrPath | Mapping[str, str], name: str, quant: str | None, report: Report
    ) -> Iterator[ModelEntry]:
        """What a model is created from. Its weights cannot be deleted during the block."""
        if isinstance(given, Mapping):
            with self._weights.provide_all(self.blobs.recipe(given, quant), name, report) as files:
                if quant and not has_quantization(files["path"], quant):
                    raise fixed_quantization("A GGUF file")
                yield ModelEntry(name, source=_UPLOADED, quant=quant, **files)
            return
        base = self._parse(given)
        found = self._resolve_team_file(base, report) if is_team_file(base) else self._locate(base)
        if not found and not quant and isinstance(base, Name):
            found = self._fetch(base, report)
        if found and isinstance(base, Name):
            found = replace(found, parent=found.name)
        if found and (not quant or has_quantization(found.path, quant)):
            with self._weights.hold(found.path, report):
                if not found.path.exists():
                    raise self.not_here(found.name)
                yield found
            return
        if found and (found.owner != "tenuto" or found.source == _UPLOADED):
            raise fixed_quantization(found.name)
        if not found and self._names_only:
            check_host(base)
        with self._provide(source_of(found, base) if found else base, quant, name, report) as made:
            yield replace(_with_files_of(made, found), quant=quant) if found else made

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

    def _forget(self, name: str, report: Report) -> bool:
        """Deletes a record, or a model in the trash. Returns whether there was one."""
        former = self._records.former(name)  # refuses a newer format
        way_back = former and self.trash.add_removed(former, self._paused())
        was_in_trash = not former and self.trash.delete(name)
        if not (self._records.delete(name) or was_in_trash):
            return False
        if former:
            prompts.clear(former.path, self.home)
        if way_back:
            report(Notice(way_back))
        for team in self._records.all():
            if name.lower() in map(str.lower, teams.needs(team.parameters)):
                report(Notice(f"The team {team.name} needs {name}. Pull it again to use the team."))
        return True

    def _checked_name(self, name: str) -> str:
        """The name as it is stored. Refuses early if its record has a newer format."""
        self._records.former(name := checked_name(name))
        return name

    def _team_with_file(self, reference: Reference) -> tuple[str, Path] | None:
        """The name and the file of a stored team, if that is still there to be read again."""
        if self._names_only or not isinstance(reference, Name):
            return None
        entry = self._records.former(str(reference))
        if entry and entry.team_file and os.access(entry.team_file, os.R_OK):
            return entry.name, Path(entry.team_file)
        return None

    def _pull_team(self, path: Path, name: str | None, report: Report) -> ModelEntry:
        team = self._resolve_team_file(path, report)
        members = [str(team.parent), *teams.needs(team.parameters)]
        name = name or self._records.free_name(team.name, teams.location(path), taken=members)
        teams.check_name(name, members)
        with self._changing():
            if entry := self._add(replace(team, name=name), report):
                return entry
        raise self.not_here(members[0])

    def _resolve_team_file(self, path: Path, report: Report) -> ModelEntry:
        """The entry for a team file, after pulling and naming each of its models."""
        team = read_team(path)
        main = self._member(team.model, report)
        settings = self._with_stored_names(team.settings, team.model, report)
        return teams.from_file(main, settings, path)

    def _with_stored_names(
        self, parameters: Mapping[str, Any], main: StrPath | None, report: Report
    ) -> dict[str, Any]:
        def stored_name(model: str) -> str:
            try:
                return self._member(model, report).name
            except IsAdapterError:
                if main is None:
                    raise
                return self.adapted(self.resolve(main, report), model, report).name

        return teams.by_name(parameters, stored_name)

    def _member(self, ref: str, report: Report) -> ModelEntry:
        """Like `resolve`, but a GGUF file that has no stored name is given one."""
        if is_team_file(reference := self._parse(ref)):
            return self._member(read_team(reference).model, report)
        entry = _unless_adapter(self.resolve(ref, report))
        if entry.owner != "user" or isinstance(reference, Name):
            return entry
        pulled = (other for other in self._records.all() if not other.created)
        same = (other for other in pulled if other.path.resolve() == entry.path.resolve())
        return next(same, None) or self.pull(ref, report=report)

    def _names_of(self, ref: StrPath) -> list[str]:
        """The stored names that `ref` means. Here a name wins over a folder spelled the same."""
        name = parse_name(ref.strip()) if isinstance(ref, str) else None
        reference = name if name and not self._names_only else self._parse(ref)
        if isinstance(reference, Name):
            return [str(reference)]
        source = teams.location(reference) if is_team_file(reference) else str(reference)
        return [one.name for one in self._records.all() if (one.team_file or one.source) == source]

    def _not_removed(self, ref: StrPath) -> TenutoError:
        entry = self.find(ref)
        if entry is None:
            return self.not_here(ref)
        if isinstance(path := self._parse(ref), Path):
            return StorageError(f"{path} is a file, not a stored name. See `tenuto list`.")
        if program := OTHER_PROGRAMS.get(entry.owner):
            return StorageError(f"{entry.name} is in {program}'s store. Remove it with {program}.")
        return ModelNotFoundError(
            f"{public(str(ref))} is stored as {entry.name}. Run `tenuto rm {entry.name}`."
        )


def _with_files_of(made: ModelEntry, entry: ModelEntry) -> ModelEntry:
    projector, adapter = made.projector or entry.projector, made.adapter or entry.adapter
    return replace(entry, path=made.path, projector=projector, adapter=adapter)


def _unless_adapter(entry: ModelEntry) -> ModelEntry:
    """Only a user's file can be one: nothing else is stored without a look at its header."""
    if entry.owner == "user" and is_adapter(read_header(entry.path)):
        raise IsAdapterError.of(entry.path)
    return entry
