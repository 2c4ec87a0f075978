"""What can guess for a model: a drafter that is on this machine, or the one to pull."""

from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from tenuto.core.errors import TenutoError
from tenuto.core.events import Report
from tenuto.formats.head import has_head, head_fits, is_only_head
from tenuto.formats.header import Header, read_header
from tenuto.memory.profile import Profile
from tenuto.memory.sizes import active_bytes
from tenuto.store.builds import heads
from tenuto.store.entry import ModelEntry
from tenuto.store.references import HubName
from tenuto.store.sources import source_of
from tenuto.store.store import Store

_MB = 10**6
_FAMILY_SHARE, _OTHER_SHARE = 6, 12  # one that is not so many times smaller seldom repays its steps
_MOST_PADDING = 512  # by which the vocabularies of one family differ
_TOKENIZER = ("tokenizer.ggml.pre", "tokenizer.ggml.eos_token_id")


class Choice(NamedTuple):
    name: str
    kind: Literal["head", "family", "other"]  # the last has another tokenizer
    size_bytes: int
    path: Path | None = None  # if it is on this machine


_FOR_ANY = Choice("smollm2:135m", "other", 105 * _MB)
_QWEN3, _QWEN35 = (
    Choice("qwen3:0.6b", "family", 520 * _MB),
    Choice("qwen3.5:0.8b", "family", 1000 * _MB),
)
_BY_FAMILY = {  # an architecture, or for Llama's its kind of tokenizer
    "smollm": _FOR_ANY._replace(kind="family"),
    "llama-bpe": Choice("llama3.2:1b-instruct-q4_K_M", "family", 810 * _MB),
    "gemma3": Choice("gemma3:270m", "family", 290 * _MB),
    "qwen2": Choice("qwen2.5:0.5b", "family", 400 * _MB),
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen3next"), _QWEN3),
    **dict.fromkeys(("qwen35", "qwen35moe"), _QWEN35),
}
_GEMMA4_SIZES = {1536: "E2B", 2560: "E4B", 2816: "26B-A4B", 5376: "31B"}  # by their widths


def usable(profile: Profile, store: Store) -> list[Choice]:
    """Those here that `draft="auto"` would try for a model that is placed so."""
    found = present(profile.header, store) if profile.guesses else []
    return [one for one in found if one.kind != "head" or profile.runs_heads]


def present(header: Header, store: Store) -> list[Choice]:
    """The best first: a head, then the family's smallest model, then the one for any."""
    folder = header.paths[0].parent if header.paths else None
    beside = {path.name: path for path in (folder.glob("*.gguf") if folder else ())}
    files = [(name, beside[name]) for name in heads(beside)]
    files += [(entry.name, entry.path) for entry in store.smaller_than(header.size_bytes * 3 // 4)]
    own = Choice("its own head", "head", 0, next(iter(header.paths), Path()))
    found = [own] * has_head(header)
    for name, path in files:
        with suppress(TenutoError):
            other = read_header(path)
            if kind := _kind(other, header):
                found.append(Choice(name, kind, other.size_bytes, path))
    for one in _small_enough(header):  # the family's too, whose end token a base model may lack
        with suppress(TenutoError):
            if entry := store.find(one.name):
                found.append(one._replace(kind="other", path=entry.path))
    return sorted(found, key=lambda one: ("head", "family", "other").index(one.kind))


def recommended(header: Header) -> Choice | None:
    """None for a model that is too quick to gain."""
    if header.architecture == "gemma4" and (
        size := _GEMMA4_SIZES.get(header.get("embedding_length"))
    ):
        return Choice(f"google/gemma-4-{size}-it-assistant", "head", 0)
    return next(iter(_small_enough(header)), None)


def pull_drafter(entry: ModelEntry, store: Store, report: Report) -> Choice | None:
    """A head from the model's own repository comes first. Returns what `auto` will then take."""
    header = read_header(entry.path)
    here = present(header, store)
    if here and here[0].kind == "head":
        return here[0]
    best = recommended(header)
    if ref := _head_in_repository(entry, report) or (best and best.name):
        store.resolve(ref, report)
    return next(iter(present(header, store)), None)


def _head_in_repository(entry: ModelEntry, report: Report) -> str | None:
    source = source_of(entry) if entry.owner == "tenuto" and not entry.created else None
    if not isinstance(source, HubName):
        return None
    from tenuto.store.hub import Repository

    with Repository(source, entry.name, report) as repository:
        found = repository.head_for(read_header(entry.path))
    return str(found) if found else None


def _small_enough(header: Header) -> list[Choice]:
    is_llama = header.architecture == "llama"
    family = header.metadata.get("tokenizer.ggml.pre") if is_llama else header.architecture
    choices = (one for one in (_BY_FAMILY.get(str(family)), _FOR_ANY) if one)
    return [one for one in choices if _is_small(one.size_bytes, one.kind, header)]


def _kind(other: Header, header: Header) -> Literal["head", "family"] | None:
    if is_only_head(other):
        return "head" if head_fits(other, header) else None
    ours, theirs = (one.metadata.get("tokenizer.ggml.tokens", 0) for one in (header, other))
    alike = all(other.metadata.get(key) == header.metadata.get(key) for key in _TOKENIZER)
    is_kin = alike and abs(ours - theirs) <= _MOST_PADDING and not other.get("pooling_type")
    return "family" if is_kin and _is_small(other.size_bytes, "family", header) else None


def _is_small(size_bytes: int, kind: str, header: Header) -> bool:
    return size_bytes * (_FAMILY_SHARE if kind == "family" else _OTHER_SHARE) <= active_bytes(
        header
    )
