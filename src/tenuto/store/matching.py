"""Finding a model that has no record under the very name asked for."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from tenuto.core.errors import TenutoError
from tenuto.core.events import Notice, Report, ignore
from tenuto.formats.header import read_header
from tenuto.store import lmstudio, ollama, teams
from tenuto.store.builds import names_quantization, quantization_in, rank
from tenuto.store.entry import ModelEntry
from tenuto.store.references import OLLAMA_HOST, HubName, Name


def in_other_programs(report: Report) -> Iterator[ModelEntry]:
    """Ollama's models, then LM Studio's. Those that cannot be read are reported."""
    for name, manifest in ollama.manifests():
        try:
            yield ollama.read_entry(name, manifest)
        except TenutoError as error:
            report(Notice(str(error)))
    yield from lmstudio.entries()


def best_match(name: Name, own: Iterable[ModelEntry]) -> ModelEntry | None:
    """Another build of the same repository among `own`, or else another program's copy."""
    if isinstance(name, HubName) and name.alias:
        return None  # Ollama has other files under the built-in names
    if entry := _best_build(name, own):
        return entry
    others = list(in_other_programs(ignore))
    spellings = (str(name).lower(), f"{OLLAMA_HOST}/{name}".lower())  # Ollama says user/model
    exact = (entry for entry in others if entry.name.lower() in spellings)
    return next(exact, None) or _best_build(name, others)


def smallest(entries: Iterable[ModelEntry], limit_bytes: int) -> list[ModelEntry]:
    """One entry for each sound file within the limit, smallest first, and none of a team."""
    sized: dict[tuple[int, int], tuple[int, ModelEntry]] = {}
    for entry in sorted(entries, key=lambda entry: entry.created):  # a plain name is preferred
        with suppress(OSError, TenutoError):
            stat = entry.path.stat()
            file = (stat.st_dev, stat.st_ino)
            if stat.st_size <= limit_bytes and file not in sized and not teams.is_team(entry):
                shards = read_header(entry.path).paths
                sized[file] = (sum(path.stat().st_size for path in shards), entry)
    ordered = sorted(sized.values(), key=lambda pair: pair[0])
    return [entry for size_bytes, entry in ordered if size_bytes <= limit_bytes]


def has_quantization(entry: ModelEntry, quant: str) -> bool:
    """By its file's name where its publisher gave it one: a header knows no Q4_K_XL."""
    named = quantization_in(entry.path.name)
    try:
        return names_quantization(named or read_header(entry.path).quantization, quant)
    except TenutoError:
        return False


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
    return has_quantization(entry, tag)
