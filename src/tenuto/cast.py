"""Which models must be loaded beside the main one."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from tenuto import team
from tenuto.errors import ModelNotFoundError, TenutoError
from tenuto.header import Header, read_header
from tenuto.settings import Settings
from tenuto.store import ModelEntry, Store

Find: TypeAlias = Callable[[str], ModelEntry]
Key: TypeAlias = tuple[int, int, int]  # of a file's content: names that share it share the weights

_DRAFT_SHARE = 6  # a drafter that is not this many times smaller seldom repays its own steps
_MOST_PADDING = 512  # by which the vocabularies of one family differ
_FAMILY = ("general.architecture", "tokenizer.ggml.pre", "tokenizer.ggml.eos_token_id")


@dataclass(frozen=True)
class Cast:
    """Drafters change no text, so they are left out if memory is short. Writers are not."""

    writers: tuple[ModelEntry, ...] = ()
    drafters: tuple[ModelEntry, ...] = ()
    embedder: ModelEntry | None = None
    auto: bool = False  # a smaller model of the family is wanted too, if there is one
    named: Mapping[str, ModelEntry] = field(default_factory=dict)  # by the settings' references

    def __or__(self, other: "Cast") -> "Cast":
        writers = distinct((*self.writers, *other.writers))
        drafters = distinct((*self.drafters, *other.drafters), but=writers)
        return Cast(writers, drafters, self.embedder or other.embedder, self.auto or other.auto)


def cast_of(settings: Settings, find: Find) -> Cast:
    named = {reference: find(reference) for reference in settings.partners}
    small = settings.cascade.small if settings.cascade else ()
    writing = (*small, *(specialist.model for specialist in settings.specialists))
    writers = distinct(named[reference] for reference in writing)
    embedder = find(team.EMBEDDER) if settings.specialists else None
    auto = settings.draft == "auto" and not settings.cascade
    return Cast(writers, distinct(named.values(), but=writers), embedder, auto, named)


def understudy(header: Header) -> ModelEntry | None:
    """The smallest model on this machine that looks like one of the same family."""
    size = header.metadata.get("tokenizer.ggml.tokens", 0)
    for entry in Store().smaller_than(header.size_bytes // _DRAFT_SHARE):
        try:
            other = read_header(entry.path)
        except TenutoError:
            continue
        if (
            all(other.metadata.get(key) == header.metadata.get(key) for key in _FAMILY)
            and abs(other.metadata.get("tokenizer.ggml.tokens", 0) - size) <= _MOST_PADDING
            and not other.get("pooling_type")
        ):
            return entry
    return None


def distinct(
    entries: Iterable[ModelEntry], but: Iterable[ModelEntry] = ()
) -> tuple[ModelEntry, ...]:
    """One for each file."""
    taken = set(map(key_of, but))
    return tuple({key: e for e in entries if (key := key_of(e)) not in taken}.values())


def key_of(entry: ModelEntry) -> Key:
    try:
        stat = entry.path.stat()
    except OSError as error:
        raise ModelNotFoundError(f"The file of {entry.name} is gone. Pull it again.") from error
    return stat.st_dev, stat.st_ino, stat.st_mtime_ns
