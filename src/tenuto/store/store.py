"""The models on this machine, and the way to new ones.

Finding a model that is here reads a few small files. What downloads or converts is imported only
when it is needed, because every start of the program passes through this module.
"""

import builtins
import difflib
import itertools
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tenuto import files
from tenuto.errors import (
    DownloadError,
    ModelNotFoundError,
    SettingsError,
    StorageError,
    TenutoError,
)
from tenuto.events import Notice, Report, ignore
from tenuto.files import StrPath
from tenuto.store import local, teams
from tenuto.store.blobs import Blobs
from tenuto.store.definition import Definition
from tenuto.store.entry import OTHER_PROGRAMS, ModelEntry
from tenuto.store.matching import best_match, has_quantization, in_other_programs, smallest
from tenuto.store.records import NewerRecordError, Records
from tenuto.store.references import (
    BUILT_IN,
    HubName,
    Name,
    OllamaName,
    Reference,
    Url,
    check_host,
    checked_name,
    is_team_file,
    only_name,
    parse_name,
    parse_reference,
)
from tenuto.store.sources import default_name, fixed_quantization, recipe_for, source_of
from tenuto.store.team_file import read_team
from tenuto.store.weights import Weights, is_whole
from tenuto.team import Team

_UPLOADED = "an upload"  # in place of a source


class Store:
    """Holds no state of its own: any number of threads and processes may share one home.

    `names_only` is for references that strangers send: none can then reach a file or a host.
    """

    def __init__(self, home: Path | None = None, *, names_only: bool = False) -> None:
        self._names_only = names_only
        self._parse = only_name if names_only else parse_reference
        self.home = files.expand(home) if home else files.home()
        self._records = Records(self.home)
        self._weights = Weights(self.home)
        self.blobs = Blobs(self.home)

    def resolve(self, ref: StrPath, report: Report = ignore) -> ModelEntry:
        """The model, which is pulled first if it is not here. Of a team, only its main model is."""
        if is_team_file(path := self._parse(ref)):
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
        """The model if it is ready to load. Never uses the network, and changes nothing."""
        reference = self._parse(ref)
        entry = self._find(reference)
        if not entry and self._names_only and isinstance(reference, HubName) and reference.alias:
            # A server pulls nothing unasked, and its client may have got this name from Ollama.
            return self._find(OllamaName(*reference.alias.split(":")))
        return entry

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
        name = None if name is None else checked_name(name)
        if name:
            self._record(name)  # a newer format is refused before the work, not after
        reference = self._parse(ref)
        if not (name or quant or template) and (team := self._team_with_file(reference)):
            name, reference = team
        if is_team_file(reference):
            if quant or template:
                raise SettingsError(
                    "--quant and --template are for one model. Pull that one with them, and then "
                    "the team without."
                )
            return self._pull_team(reference, name, report)
        entry = self._reusable(reference, quant, changed=bool(name or template))
        if entry and isinstance(reference, Path):
            name = name or self._free_name(entry.name, entry.source)
        entry = entry and self._adopt(entry, name, template, report)
        entry = entry or self._fetch(reference, quant, name, template, report)
        self._sweep()
        return entry

    def copy(self, ref: StrPath, name: str, report: Report = ignore) -> ModelEntry:
        """Gives a model that is here a second name, in place of whatever had that name."""
        name = checked_name(name)
        entry = self.find(ref)
        if entry and is_team_file(path := self._parse(ref)):
            return self._pull_team(path, name, report)
        entry = entry and self._keep(replace(entry, name=name), report)
        if entry is None:
            raise self.not_here(ref)
        self._sweep()
        return entry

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
        name, definition = checked_name(name), definition.checked(report)
        self._record(name)  # a newer format is refused before the work, not after
        definition = replace(definition, parameters=self._by_name(definition.parameters, report))
        try:
            if not isinstance(base, Mapping):
                return self._create_from(name, self._parse(base), definition, quant, report)
            recipe = self.blobs.recipe(base, quant, report)
            with self._weights.provide(recipe, name, report) as path:
                entry = ModelEntry(name, path, _UPLOADED, quant=quant)
                if quant and not has_quantization(entry, quant):
                    raise fixed_quantization("A GGUF file")
                entry = self._save(definition.applied(entry, name), report)
            self.blobs.discard_stored(base)
            return entry
        finally:
            self._sweep()

    def list(self, report: Report = ignore) -> builtins.list[ModelEntry]:
        """Tenuto's models, then Ollama's and LM Studio's. What cannot be read is reported."""
        entries: dict[str, ModelEntry] = {}
        for entry in itertools.chain(self._records.all(report), in_other_programs(report)):
            entries.setdefault(entry.name.lower(), entry)
        return builtins.list(entries.values())

    def smaller_than(self, size_bytes: int) -> builtins.list[ModelEntry]:
        """The models here of at most that size, smallest first: each file once, and no team."""
        return smallest(self.list(), size_bytes)

    def remove(self, ref: StrPath, report: Report = ignore) -> None:
        """Forgets a name, and deletes its weights if they are Tenuto's and have no other name."""
        removed = False
        for name in self._names_of(ref):
            self._record(name)  # refuses a newer format
            forgotten = self._records.delete(name)
            removed |= forgotten | self._weights.discard_partial(name)
            for team in teams.in_need_of(name, self._records.all()) if forgotten else ():
                report(Notice(f"The team {team} needs {name}. Pull it again to use the team."))
        self._sweep()
        if removed:
            return
        entry = self.find(ref)
        if entry is None:
            raise self.not_here(ref)
        if isinstance(path := self._parse(ref), Path):
            raise StorageError(f"{path} is a file, not a stored name. See `tenuto list`.")
        if entry.owner in OTHER_PROGRAMS:
            program = OTHER_PROGRAMS[entry.owner]
            raise StorageError(f"{entry.name} is in {program}'s store. Remove it with {program}.")
        raise ModelNotFoundError(f"{ref} is stored as {entry.name}. Run `tenuto rm {entry.name}`.")

    def not_here(self, ref: StrPath) -> ModelNotFoundError:
        """The error for a reference that `find` does not find."""
        if is_team_file(path := self._parse(ref)):
            ref = read_team(path).model
        return ModelNotFoundError(
            f"{ref} is not on this machine. See `tenuto list`, or get it with `tenuto pull`."
            + self._suggestion(str(ref))
        )

    def _find(self, reference: Reference) -> ModelEntry | None:
        if is_team_file(reference):
            team = read_team(reference)
            main = self.find(team.model)
            return main and teams.from_file(main, team.settings, reference)
        if isinstance(reference, Path) and (entry := local.file_entry(reference)):
            return entry
        if isinstance(reference, Name):
            entry = self._records.read(str(reference)) or best_match(reference, self._records.all())
        else:
            entry = self._made_from(reference)
        return entry if entry and entry.path.exists() else None

    def _made_from(self, source: Url | Path) -> ModelEntry | None:
        """The model under the source's own name, or else a plain copy under another."""
        state = local.fingerprint(source) if isinstance(source, Path) else None
        pulled = (entry for entry in self._records.all() if not entry.created)
        made = [e for e in pulled if (e.source, e.fingerprint) == (str(source), state)]
        own = [entry for entry in made if entry.name.startswith(default_name(source))]
        plain = [entry for entry in made if not (entry.quant or entry.template)]
        return min(own or plain, key=lambda entry: len(entry.name), default=None)

    def _reusable(
        self, reference: Reference, quant: str | None, changed: bool
    ) -> ModelEntry | None:
        """What a pull can use as it is, without asking its source for news."""
        entry = local.file_entry(reference, quant) if isinstance(reference, Path) else None
        with suppress(TenutoError):  # whatever is wrong with the stored copy, the pull replaces it
            entry = entry or self._find(reference)
        if entry is None or not is_whole(entry.path):
            return None
        if quant and not has_quantization(entry, quant):
            if entry.owner == "user":
                raise fixed_quantization(entry.source)
            return None
        return entry if changed or quant or entry.created or entry.owner != "tenuto" else None

    def _adopt(
        self, entry: ModelEntry, name: str | None, template: str | None, report: Report
    ) -> ModelEntry | None:
        """Pulls a model whose weights are here. None if they were removed just now."""
        if program := OTHER_PROGRAMS.get(entry.owner):
            report(Notice(f"{entry.name} is used where it is, in {program}'s store."))
        if not (name or template):
            return entry
        entry = replace(entry, name=name or entry.name, template=template or entry.template)
        return self._keep(entry, report)

    def _team_with_file(self, reference: Reference) -> tuple[str, Path] | None:
        """The name and the file of a stored team, if that is still there to be read again."""
        if self._names_only or not isinstance(reference, Name):
            return None
        entry = self._record(str(reference))
        if entry and entry.team_file and os.access(entry.team_file, os.R_OK):
            return entry.name, Path(entry.team_file)
        return None

    def _pull_team(self, path: Path, name: str | None, report: Report) -> ModelEntry:
        team = self._gathered(path, report)
        members = [str(team.parent), *teams.needs(team.parameters)]
        name = name or self._free_name(team.name, teams.location(path), taken=members)
        teams.check_name(name, members)
        if not (entry := self._keep(replace(team, name=name), report)):
            raise self.not_here(members[0])
        self._sweep()
        return entry

    def _gathered(self, path: Path, report: Report) -> ModelEntry:
        """The team of a file, once each of its models is here and has a name."""
        team = read_team(path)
        main = self._member(team.model, report)
        return teams.from_file(main, self._by_name(team.settings, report), path)

    def _by_name(self, parameters: Mapping[str, Any], report: Report) -> dict[str, Any]:
        return teams.by_name(parameters, lambda model: self._member(model, report).name)

    def _member(self, ref: str, report: Report) -> ModelEntry:
        """As `resolve`, but a file gets a name, unless it has one."""
        if is_team_file(reference := self._parse(ref)):
            return self._member(read_team(reference).model, report)
        entry = self.resolve(ref, report)
        if entry.owner != "user" or isinstance(reference, Name):
            return entry
        pulled = (other for other in self._records.all() if not other.created)
        same = (other for other in pulled if other.path.resolve() == entry.path.resolve())
        return next(same, None) or self.pull(ref, report=report)

    def _keep(self, entry: ModelEntry, report: Report) -> ModelEntry | None:
        with self._weights.hold(entry.path, report):
            return self._save(entry, report) if entry.path.exists() else None

    def _create_from(
        self, name: str, base: Reference, definition: Definition, quant: str | None, report: Report
    ) -> ModelEntry:
        """Another quantization is made for the new model alone: `base` stays as it is."""
        found = self._gathered(base, report) if is_team_file(base) else self._find(base)
        if not found and not quant and isinstance(base, Name):
            found = self._fetch(base, None, None, None, report)
        if found and isinstance(base, Name):
            found = replace(found, parent=found.name)
        if found and (not quant or has_quantization(found, quant)):
            if entry := self._keep(definition.applied(found, name), report):
                return entry
            raise self.not_here(found.name)
        if found and (found.owner != "tenuto" or found.source == _UPLOADED):
            raise fixed_quantization(found.name)
        if not found and self._names_only:
            check_host(base)
        source = source_of(found) if found else base
        with (
            recipe_for(source, quant, report) as recipe,
            self._weights.provide(recipe, name, report) as path,
        ):
            entry = found or replace(ModelEntry(name, path, str(source)), **recipe.details)
            entry = replace(entry, path=path, quant=quant)
            return self._save(definition.applied(entry, name), report)

    def _sweep(self) -> None:
        self._weights.sweep(self._records.mention)
        self.blobs.sweep()

    def _fetch(
        self,
        reference: Reference,
        quant: str | None,
        name: str | None,
        template: str | None,
        report: Report,
    ) -> ModelEntry:
        own_name = str(reference)
        if not isinstance(reference, Name):
            own_name = self._free_name(default_name(reference), str(reference))
        if former := self._record(own_name):  # a name that the user chose leads on to its source
            if former.created:
                raise SettingsError(f"{former.name} was created, not pulled. Create it again.")
            own_name, quant = former.name, quant or former.quant
            template = template or former.template
            reference = source_of(former)
        elif self._names_only:
            check_host(reference)
        name = name or own_name
        try:
            with (
                recipe_for(reference, quant, report) as recipe,
                self._weights.provide(recipe, name, report) as path,
            ):
                entry = ModelEntry(name, path, str(reference), quant=quant, template=template)
                return self._save(replace(entry, **recipe.details), report)
        except (ModelNotFoundError, DownloadError) as error:
            if not former and isinstance(reference, Name):
                error.args = (f"{error}{self._suggestion(own_name)}",)
            raise

    def _save(self, entry: ModelEntry, report: Report) -> ModelEntry:
        teams.check_name(entry.name, teams.needs(entry.parameters))
        former = self._record(entry.name)
        self._records.write(entry)
        if former and former.path != entry.path:
            report(Notice(f"This replaces the earlier {entry.name}."))
        return entry

    def _record(self, name: str) -> ModelEntry | None:
        """The record that a pull is about to write over. A damaged one is as good as none."""
        try:
            return self._records.read(name)
        except NewerRecordError:
            raise
        except StorageError:
            return None

    def _free_name(self, wanted: str, source: str, taken: Collection[str] = ()) -> str:
        """Many files are called model.gguf, and one must not push out another unasked."""
        for number in itertools.count(1):
            name = wanted if number == 1 else f"{wanted}-{number}"
            holder = self._record(name)
            origin = holder and (holder.team_file if holder.created else holder.source)
            if (holder is None or origin == source) and name.lower() not in map(str.lower, taken):
                break
        return name

    def _names_of(self, ref: StrPath) -> builtins.list[str]:
        """A stored name is taken as one here, even beside a folder that is spelled the same."""
        name = parse_name(ref.strip()) if isinstance(ref, str) else None
        reference = name if name and not self._names_only else self._parse(ref)
        if isinstance(reference, Name):
            return [str(reference)]
        source = teams.location(reference) if is_team_file(reference) else str(reference)
        return [one.name for one in self._records.all() if (one.team_file or one.source) == source]

    def _suggestion(self, text: str) -> str:
        known = {*BUILT_IN, *(entry.name for entry in self.list())}
        if text.lower() in BUILT_IN or text in known:
            return ""
        close = difflib.get_close_matches(text, known, n=1, cutoff=0.7)
        return f"\nDid you mean {close[0]}?" if close else ""
