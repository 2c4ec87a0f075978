"""`Store`: finds, pulls, creates, copies and removes the models on this machine.

Finding a model that is here reads a few small files. What downloads or converts is imported only
when it is needed, because every start of the program passes through this module.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tenuto.core.errors import (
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
from tenuto.formats.adapter import is_adapter
from tenuto.formats.header import read_header
from tenuto.store import teams
from tenuto.store.builds import has_quantization
from tenuto.store.definition import Definition
from tenuto.store.entry import OTHER_PROGRAMS, ModelEntry
from tenuto.store.puller import Puller
from tenuto.store.references import (
    Name,
    Reference,
    check_host,
    checked_name,
    is_team_file,
    parse_name,
)
from tenuto.store.sources import fixed_quantization, source_of
from tenuto.store.team_file import read_team

_UPLOADED = "an upload"  # the `source` of a model that was uploaded


class Store(Puller):
    """The state is all on disk, so any number of threads and processes may share one home.

    A model that loses its name goes to the `trash`, and a notice says how to get it back.
    """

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
