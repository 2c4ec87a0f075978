"""Beside a generation that is paused on disk, what the server needs to go on answering its request.

A stub is found by the generation's id, so any server that shares the folder can take it up.
"""

import hashlib
import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from tenuto import wire
from tenuto.errors import StorageError
from tenuto.files import atomic_write, writing
from tenuto.saving import shelf
from tenuto.server.errors import HttpError
from tenuto.server.terms import Entry, Terms

VERSION = 1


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
    _sweep()


def read(generation_id: str) -> Stub | None:
    """None if there is none, or its generation has ended or expired meanwhile."""
    return _read(_path(generation_id))


def read_all() -> list[Stub]:
    """Those that can be read."""
    found = []
    for path in _path("").parent.glob("*.json"):
        with suppress(StorageError):
            found.append(_read(path))
    return list(filter(None, found))


def delete(generation_id: str, files: Mapping[int, Path]) -> None:
    stub = _path(generation_id)
    for path in (stub, stub.with_suffix(".lock"), *files.values()):
        with suppress(OSError):
            path.unlink()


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


def _sweep() -> None:
    for path in _path("").parent.iterdir():
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > shelf.KEEP_DAYS * 86400:
                path.unlink()


def _read(path: Path) -> Stub | None:
    try:
        record = json.loads(path.read_bytes())
        if record["version"] > VERSION:
            raise StorageError("This generation was paused by a newer Tenuto. Upgrade this one.")
        stub = Stub(
            Terms(**record["terms"]),
            [(int(choice), wire.decode(event)) for choice, event in record["entries"]],
            {int(choice): shelf.folder() / Path(name).name for choice, name in record["files"]},
        )
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise StorageError(
            f"{path} cannot be read. `tenuto.paused()` still finds its generation."
        ) from error
    return stub if all(file.exists() for file in stub.files.values()) else None


def _path(generation_id: str) -> Path:
    """An id lets its holder read the answer, so a listing of the folder does not show it."""
    name = hashlib.sha256(generation_id.encode(errors="replace")).hexdigest()[:32]
    return shelf.folder() / "requests" / f"{name}.json"
