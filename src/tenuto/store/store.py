"""The models on this machine, and the way to new ones.

Finding a model that is here reads a few small files. What downloads or converts is imported only
when it is needed, because every start of the program passes through this module.
"""

import builtins
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tenuto.core import files
from tenuto.core.errors import ModelNotFoundError, SettingsError, StorageError, TenutoError
from tenuto.core.events import Notice, Report, ignore
from tenuto.core.files import StrPath
from tenuto.core.team import Team
from tenuto.core.urls import public
from tenuto.store import teams
from tenuto.store.blobs import Blobs
from tenuto.store.definition import Definition
from tenuto.store.displacing import Displacer
from tenuto.store.entry import OTHER_PROGRAMS, ModelEntry
from tenuto.store.finder import Finder
from tenuto.store.keeper import Keeper
from tenuto.store.matching import smallest
from tenuto.store.paused import PausedAnswers
from tenuto.store.records import Records
from tenuto.store.references import Name, Reference, checked_name, is_team_file, parse_name
from tenuto.store.team_file import read_team
from tenuto.store.trash import Trash
from tenuto.store.weights import StoredWeights


class Store:
    """All that counts is on disk: any number of threads and processes may share one home.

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
        self.blobs = Blobs(self.home)
        self.trash = Trash(self.home)
        self._records = Records(self.home)
        self._weights = StoredWeights(self.home)
        self._finder = Finder(self._records, self.trash, names_only)
        self._paused_on_server = paused_on_server

    def resolve(self, ref: StrPath, report: Report = ignore) -> ModelEntry:
        """The model, which is pulled first if it is not here. Of a team, only its main model is."""
        if is_team_file(path := self._finder.parse(ref)):
            team = read_team(path)
            return teams.from_file(self.resolve(team.model, report), team.settings, path)
        return self.find(ref) or self.pull(ref, report=report)

    def resolve_team(
        self, team: Team, report: Report = ignore, name: str | None = None
    ) -> ModelEntry:
        """As `resolve`, with the team's own objects as parameters. It is not for storing."""
        main = self.resolve(team.model, report)
        return teams.led_by(main, team.settings, name or main.name)

    def find(self, ref: StrPath) -> ModelEntry | None:
        """The model if it is ready to load. Never uses the network."""
        return self._finder.find(ref)

    def not_here(self, ref: StrPath) -> ModelNotFoundError:
        """The error for a reference that `find` does not find."""
        return self._finder.not_here(ref)

    def list(self, report: Report = ignore) -> builtins.list[ModelEntry]:
        """Tenuto's models, then Ollama's and LM Studio's. What cannot be read is reported."""
        return self._finder.entries(report)

    def smaller_than(self, size_bytes: int) -> builtins.list[ModelEntry]:
        """The models here of at most that size, smallest first: each file once, and no team."""
        return smallest(self.list(), size_bytes)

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
        name = None if name is None else self._writable(name)
        reference = self._finder.parse(ref)
        if not (name or quant or template) and (team := self._team_with_file(reference)):
            name, reference = team
        if not is_team_file(reference):
            with self._changing(report) as keeper:
                return keeper.pull(reference, quant, name, template)
        if quant or template:
            raise SettingsError(
                "--quant and --template are for one model. Pull that one with them, and then "
                "the team without."
            )
        return self._pull_team(reference, name, report)

    def copy(self, ref: StrPath, name: str, report: Report = ignore) -> ModelEntry:
        """Gives a model that is here a second name, or takes one out of the trash."""
        name, entry = self._writable(name), self.find(ref)
        if entry and is_team_file(path := self._finder.parse(ref)):
            return self._pull_team(path, name, report)
        with self._changing(report) as keeper:
            copied = entry and keeper.keep(replace(entry, name=name))
            if trashed := self.trash.read(str(ref)):
                copied = copied or keeper.fetch_again(replace(trashed, name=name))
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
        name, definition = self._writable(name), definition.checked(report)
        definition = replace(definition, parameters=self._by_name(definition.parameters, report))
        with self._changing(report) as keeper:
            if isinstance(base, Mapping):
                recipe = self.blobs.recipe(base, quant, report)
                entry = keeper.from_upload(name, recipe, definition, quant)
                self.blobs.discard_stored(base)
                return entry
            if is_team_file(reference := self._finder.parse(base)):
                found: ModelEntry | None = self._gathered(reference, report)
            else:
                found = self._finder.locate(reference)
            return keeper.derive(name, reference, found, definition, quant)

    def remove(self, ref: StrPath, report: Report = ignore, *, force: bool = False) -> None:
        """Forgets a name, and deletes its weights if they are Tenuto's and have no other name.

        A model that paused answers need is refused, or with `force`, goes to the trash whole.
        """
        if not force:
            self.check_removable(ref)
        removed = False
        with self._changing(report) as keeper:
            for name in self._names_of(ref):
                forgotten = keeper.forget(name)
                removed |= forgotten | self._weights.discard_partial(name)
                for team in teams.in_need_of(name, self._records.all()) if forgotten else ():
                    report(Notice(f"The team {team} needs {name}. Pull it again to use the team."))
        if not removed:
            raise self._not_removed(ref)

    def check_removable(self, ref: StrPath) -> None:
        """Raises if `remove` would refuse it for the sake of paused answers."""
        answers = PausedAnswers(self._records, self._paused_on_server)
        for name in self._names_of(ref):
            if entry := self._records.former(name) or self.trash.read(name):
                answers.check_unneeded(entry)

    @contextmanager
    def _changing(self, report: Report) -> Iterator[Keeper]:
        """Sweeps after a failure too, which may be for want of the space that this frees."""
        answers = PausedAnswers(self._records, self._paused_on_server)
        displacer = Displacer(self._records, self.trash, answers, report)
        try:
            yield Keeper(self._finder, self._records, self._weights, displacer, report)
        finally:
            self._records.migrate()
            self.trash.expire(answers.needing)
            # In this order, since a model enters the trash before it loses its record.
            self._weights.sweep(lambda key: self._records.mention(key) or self.trash.keeps(key))
            self.blobs.sweep()

    def _writable(self, name: str) -> str:
        """As it is stored. A record in a newer format is refused before the work, not after."""
        self._records.former(name := checked_name(name))
        return name

    def _team_with_file(self, reference: Reference) -> tuple[str, Path] | None:
        """The name and the file of a stored team, if that is still there to be read again."""
        if self._finder.names_only or not isinstance(reference, Name):
            return None
        entry = self._records.former(str(reference))
        if entry and entry.team_file and os.access(entry.team_file, os.R_OK):
            return entry.name, Path(entry.team_file)
        return None

    def _pull_team(self, path: Path, name: str | None, report: Report) -> ModelEntry:
        team = self._gathered(path, report)
        members = [str(team.parent), *teams.needs(team.parameters)]
        name = name or self._records.free_name(team.name, teams.location(path), taken=members)
        teams.check_name(name, members)
        with self._changing(report) as keeper:
            if entry := keeper.keep(replace(team, name=name)):
                return entry
        raise self.not_here(members[0])

    def _gathered(self, path: Path, report: Report) -> ModelEntry:
        """The team of a file, once each of its models is here and has a name."""
        team = read_team(path)
        main = self._member(team.model, report)
        return teams.from_file(main, self._by_name(team.settings, report), path)

    def _by_name(self, parameters: Mapping[str, Any], report: Report) -> dict[str, Any]:
        return teams.by_name(parameters, lambda model: self._member(model, report).name)

    def _member(self, ref: str, report: Report) -> ModelEntry:
        """As `resolve`, but a file gets a name, unless it has one."""
        if is_team_file(reference := self._finder.parse(ref)):
            return self._member(read_team(reference).model, report)
        entry = self.resolve(ref, report)
        if entry.owner != "user" or isinstance(reference, Name):
            return entry
        pulled = (other for other in self._records.all() if not other.created)
        same = (other for other in pulled if other.path.resolve() == entry.path.resolve())
        return next(same, None) or self.pull(ref, report=report)

    def _names_of(self, ref: StrPath) -> builtins.list[str]:
        """A stored name is taken as one here, even beside a folder that is spelled the same."""
        name = parse_name(ref.strip()) if isinstance(ref, str) else None
        reference = name if name and not self._finder.names_only else self._finder.parse(ref)
        if isinstance(reference, Name):
            return [str(reference)]
        source = teams.location(reference) if is_team_file(reference) else str(reference)
        return [one.name for one in self._records.all() if (one.team_file or one.source) == source]

    def _not_removed(self, ref: StrPath) -> TenutoError:
        entry = self.find(ref)
        if entry is None:
            return self.not_here(ref)
        if isinstance(path := self._finder.parse(ref), Path):
            return StorageError(f"{path} is a file, not a stored name. See `tenuto list`.")
        if program := OTHER_PROGRAMS.get(entry.owner):
            return StorageError(f"{entry.name} is in {program}'s store. Remove it with {program}.")
        return ModelNotFoundError(
            f"{public(str(ref))} is stored as {entry.name}. Run `tenuto rm {entry.name}`."
        )
