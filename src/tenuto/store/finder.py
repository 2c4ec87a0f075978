"""Which model a reference leads to on this machine. This uses no network."""

import difflib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tenuto.core.errors import ModelNotFoundError, TenutoError
from tenuto.core.events import Report, ignore
from tenuto.core.files import StrPath
from tenuto.core.urls import public
from tenuto.formats.header import read_header
from tenuto.store import lmstudio, local, ollama, teams
from tenuto.store.builds import has_quantization, rank
from tenuto.store.entry import ModelEntry
from tenuto.store.records import Records
from tenuto.store.references import (
    BUILT_IN,
    OLLAMA_HOST,
    HubName,
    Name,
    OllamaName,
    Reference,
    Url,
    default_name,
    is_team_file,
    only_name,
    parse_reference,
)
from tenuto.store.team_file import read_team
from tenuto.store.trash import Trash


class Finder:
    """The part of a `Store` that only reads."""

    def __init__(self, home: Path, names_only: bool) -> None:
        self.trash = Trash(home)
        self._records = Records(home)
        self._names_only = names_only

    def find(self, ref: StrPath) -> ModelEntry | None:
        """The model if it is ready to load."""
        reference = self._parse(ref)
        entry = self._locate(reference)
        if not entry and self._names_only and isinstance(reference, HubName) and reference.alias:
            # A server pulls nothing unasked, and its client may have got this name from Ollama.
            return self._locate(OllamaName(*reference.alias.split(":")))
        return entry

    def list(self, report: Report = ignore) -> list[ModelEntry]:
        """Tenuto's models, then Ollama's and LM Studio's. What cannot be read is reported."""
        entries: dict[str, ModelEntry] = {}
        for entry in itertools.chain(self._records.all(report), _in_other_programs(report)):
            entries.setdefault(entry.name.lower(), entry)
        return list(entries.values())

    def smaller_than(self, size_bytes: int) -> Sequence[ModelEntry]:
        """The models here of at most that size, smallest first: each file once, and no team."""
        sized: dict[tuple[int, int], tuple[int, ModelEntry]] = {}
        for entry in sorted(self.list(), key=lambda entry: entry.created):  # pulled names first
            with suppress(OSError, TenutoError):
                stat = entry.path.stat()
                file = (stat.st_dev, stat.st_ino)
                if stat.st_size <= size_bytes and file not in sized and not teams.is_team(entry):
                    shards = read_header(entry.path).paths
                    sized[file] = (sum(path.stat().st_size for path in shards), entry)
        ordered = sorted(sized.values(), key=lambda pair: pair[0])
        return [entry for total_bytes, entry in ordered if total_bytes <= size_bytes]

    def not_here(self, ref: StrPath) -> ModelNotFoundError:
        """The error for a reference that `find` does not find."""
        if is_team_file(path := self._parse(ref)):
            ref = read_team(path).model
        ref = public(str(ref))
        if self.trash.read(ref):
            return ModelNotFoundError(
                f"The weights of {ref} were not kept. `tenuto cp {ref} NAME` fetches them again."
            )
        return ModelNotFoundError(
            f"{ref} is not on this machine. See `tenuto list`, or get it with `tenuto pull`."
            + self._suggestion(ref)
        )

    def _parse(self, ref: StrPath) -> Reference:
        return only_name(ref) if self._names_only else parse_reference(ref)

    def _locate(self, reference: Reference) -> ModelEntry | None:
        if is_team_file(reference):
            team = read_team(reference)
            main = self.find(team.model)
            return main and teams.from_file(main, team.settings, reference)
        if isinstance(reference, Path) and (entry := local.file_entry(reference)):
            return entry
        if isinstance(reference, Name):
            entry = self._records.read(str(reference)) or self.trash.read(str(reference))
            entry = entry or _best_match(reference, self._records.all())
        else:
            entry = self._made_from(reference)
        return entry if entry and entry.path.exists() else None

    def _suggestion(self, text: str) -> str:
        """A "Did you mean" line to add to an error, or an empty string."""
        known = {*BUILT_IN, *(entry.name for entry in self.list())}
        if text.lower() in BUILT_IN or text in known:
            return ""
        close = difflib.get_close_matches(text, known, n=1, cutoff=0.7)
        return f"\nDid you mean {close[0]}?" if close else ""

    def _made_from(self, source: Url | Path) -> ModelEntry | None:
        """The model pulled from `source`: under its default name, else an unchanged copy."""
        state = local.fingerprint(source) if isinstance(source, Path) else None
        pulled = (entry for entry in self._records.all() if not entry.created)
        made = [e for e in pulled if (e.source, e.fingerprint) == (str(source), state)]
        own = [entry for entry in made if entry.name.startswith(default_name(source))]
        plain = [entry for entry in made if not (entry.quant or entry.template)]
        return min(own or plain, key=lambda entry: len(entry.name), default=None)


def _in_other_programs(report: Report) -> Iterator[ModelEntry]:
    """Ollama's models, then LM Studio's. Those that cannot be read are reported."""
    yield from ollama.entries(report)
    yield from lmstudio.entries()


def _best_match(name: Name, own: Iterable[ModelEntry]) -> ModelEntry | None:
    """Another build of the same repository among `own`, or else another program's copy."""
    if isinstance(name, HubName) and name.alias:
        return None  # Ollama has other files under the built-in names
    if entry := _best_build(name, own):
        return entry
    others = list(_in_other_programs(ignore))
    spellings = (str(name).lower(), f"{OLLAMA_HOST}/{name}".lower())  # Ollama says user/model
    exact = (entry for entry in others if entry.name.lower() in spellings)
    return next(exact, None) or _best_build(name, others)


def _best_build(name: Name, entries: Iterable[ModelEntry]) -> ModelEntry | None:
    """`org/repo` means any build of it, and `org/repo:Q8_0` that build, however it was pulled."""
    if not isinstance(name, HubName):
        return None
    repo = str(replace(name, tag=None)).lower()
    matches = [
        entry
        for entry in entries
        if entry.name.lower().partition(":")[0] == repo
        and entry.path.exists()
        and (name.tag is None or _is_build(entry, name.tag))
    ]
    return min(matches, key=lambda entry: rank(entry.name.partition(":")[2]), default=None)


def _is_build(entry: ModelEntry, tag: str) -> bool:
    if tag.lower().endswith(".gguf"):
        return tag.lower() == entry.path.name.lower()
    return has_quantization(entry.path, tag)
