"""Which model a reference leads to on this machine. This uses no network."""

import difflib
import itertools
from pathlib import Path

from tenuto.core.errors import ModelNotFoundError
from tenuto.core.events import Report, ignore
from tenuto.core.files import StrPath
from tenuto.core.urls import public
from tenuto.store import local, teams
from tenuto.store.entry import ModelEntry
from tenuto.store.matching import best_match, in_other_programs
from tenuto.store.records import Records
from tenuto.store.references import (
    BUILT_IN,
    HubName,
    Name,
    OllamaName,
    Reference,
    Url,
    is_team_file,
    only_name,
    parse_reference,
)
from tenuto.store.sources import default_name
from tenuto.store.team_file import read_team
from tenuto.store.trash import Trash


class Finder:
    def __init__(self, records: Records, trash: Trash, names_only: bool) -> None:
        self._records = records
        self._trash = trash
        self.names_only = names_only

    def parse(self, ref: StrPath) -> Reference:
        return only_name(ref) if self.names_only else parse_reference(ref)

    def find(self, ref: StrPath) -> ModelEntry | None:
        reference = self.parse(ref)
        entry = self.locate(reference)
        if not entry and self.names_only and isinstance(reference, HubName) and reference.alias:
            # A server pulls nothing unasked, and its client may have got this name from Ollama.
            return self.locate(OllamaName(*reference.alias.split(":")))
        return entry

    def locate(self, reference: Reference) -> ModelEntry | None:
        if is_team_file(reference):
            team = read_team(reference)
            main = self.find(team.model)
            return main and teams.from_file(main, team.settings, reference)
        if isinstance(reference, Path) and (entry := local.file_entry(reference)):
            return entry
        if isinstance(reference, Name):
            entry = self._records.read(str(reference)) or self._trash.read(str(reference))
            entry = entry or best_match(reference, self._records.all())
        else:
            entry = self._made_from(reference)
        return entry if entry and entry.path.exists() else None

    def entries(self, report: Report = ignore) -> list[ModelEntry]:
        entries: dict[str, ModelEntry] = {}
        for entry in itertools.chain(self._records.all(report), in_other_programs(report)):
            entries.setdefault(entry.name.lower(), entry)
        return list(entries.values())

    def not_here(self, ref: StrPath) -> ModelNotFoundError:
        if is_team_file(path := self.parse(ref)):
            ref = read_team(path).model
        ref = public(str(ref))
        if self._trash.read(ref):
            return ModelNotFoundError(
                f"The weights of {ref} were not kept. `tenuto cp {ref} NAME` fetches them again."
            )
        return ModelNotFoundError(
            f"{ref} is not on this machine. See `tenuto list`, or get it with `tenuto pull`."
            + self.suggestion(ref)
        )

    def suggestion(self, text: str) -> str:
        """A line to add to an error, or nothing."""
        known = {*BUILT_IN, *(entry.name for entry in self.entries())}
        if text.lower() in BUILT_IN or text in known:
            return ""
        close = difflib.get_close_matches(text, known, n=1, cutoff=0.7)
        return f"\nDid you mean {close[0]}?" if close else ""

    def _made_from(self, source: Url | Path) -> ModelEntry | None:
        """The model under the source's own name, or else a plain copy under another."""
        state = local.fingerprint(source) if isinstance(source, Path) else None
        pulled = (entry for entry in self._records.all() if not entry.created)
        made = [e for e in pulled if (e.source, e.fingerprint) == (str(source), state)]
        own = [entry for entry in made if entry.name.startswith(default_name(source))]
        plain = [entry for entry in made if not (entry.quant or entry.template)]
        return min(own or plain, key=lambda entry: len(entry.name), default=None)
