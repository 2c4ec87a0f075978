"""Beside a generation that is paused on disk, what the server needs to go on answering its request.

A stub is found by the generation's id, so any server that shares the folder can take it up.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from tenuto.core.events import Done
from tenuto.core.files import MALFORMED, atomic_write, writing
from tenuto.engine.saving import paused_store
from tenuto.formats import wire
from tenuto.server.config import MAX_CHOICES
from tenuto.server.dialects import DIALECTS
from tenuto.server.errors import HttpError
from tenuto.server.terms import Entry, Terms

VERSION = 1

_TERMS = TypeAdapter(Terms)


class DamagedStubError(HttpError):
    def __init__(self) -> None:
        super().__init__(
            409,
            "The server's record of this generation cannot be read. DELETE it to free its id. "
            "On the server's machine, `tenuto.paused()` still finds the generation.",
        )


@dataclass(frozen=True, slots=True)
class Stub:
    terms: Terms
    entries: list[Entry]
    files: Mapping[int, Path]  # of the choices that have not ended


def write(stub: Stub) -> None:
    record = {
        "version": VERSION,
        "terms": asdict(stub.terms),
        "entries": [[choice, wire.encode(event)] for choice, event in stub.entries],
        "files": [[choice, path.name] for choice, path in stub.files.items()],
    }
    path = _path(stub.terms.id)
    with writing(path):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic_write(path, private=True) as file:
        file.write(json.dumps(record).encode())
    paused_store.sweep(path.parent.iterdir())


def read(generation_id: str) -> Stub | None:
    """None if there is none, or its generation has ended or expired meanwhile."""
    return _read(_path(generation_id))


def read_all() -> list[Stub]:
    """Those that can be read."""
    found = []
    for path in _path("").parent.glob("*.json"):
        with suppress(HttpError):
            found.append(_read(path))
    return list(filter(None, found))


def delete(generation_id: str, reason: str) -> None:
    """The stub alone, which frees the id."""
    stub = _path(generation_id)
    paused_store.delete(stub, reason)
    with suppress(OSError):
        stub.with_suffix(".lock").unlink()


@contextmanager
def claimed(generation_id: str) -> Iterator[None]:
    """Held while a server works on it, so that no other does too."""
    lock = FileLock(_path(generation_id).with_suffix(".lock"), thread_local=False)
    with writing(lock.lock_file), suppress(Timeout):
        lock.acquire(timeout=0)
    if not lock.is_locked:
        raise HttpError(409, "Another server has resumed this generation. Ask that one.")
    try:
        yield
    finally:
        lock.release()


def _read(path: Path) -> Stub | None:
    try:
        record = json.loads(path.read_bytes())
        if record["version"] > VERSION:
            raise HttpError(409, "This generation was paused by a newer Tenuto. Upgrade this one.")
        stub = Stub(
            _TERMS.validate_python(record["terms"]),
            [(int(choice), wire.decode(event)) for choice, event in record["entries"]],
            {
                int(choice): paused_store.folder() / Path(name).name
                for choice, name in record["files"]
            },
        )
    except FileNotFoundError:
        return None
    except OSError as error:
        problem = f"The record of this generation cannot be read now: {error.strerror}."
        raise HttpError(503, f"{problem} Try again.") from error
    except MALFORMED as error:
        raise DamagedStubError from error
    if not _is_whole(stub):
        raise DamagedStubError
    return stub if all(file.exists() for file in stub.files.values()) else None


def _is_whole(stub: Stub) -> bool:
    """Each choice has either ended or a file."""
    ended = {choice for choice, event in stub.entries if isinstance(event, Done)}
    choices = range(min(stub.terms.choices, MAX_CHOICES + 1))
    return (
        stub.terms.dialect in DIALECTS
        and sorted([*ended, *stub.files]) == list(choices)
        and all(choice in choices for choice, _ in stub.entries)
    )


def _path(generation_id: str) -> Path:
    """An id lets its holder read the answer, so a listing of the folder does not show it."""
    name = hashlib.sha256(generation_id.encode(errors="replace")).hexdigest()[:32]
    return paused_store.folder() / "requests" / f"{name}.json"
