"""The server's record of a request that is paused on disk: its spec, and what has been sent.

It lies beside the generations that the engine saved, and is found by the generation's id. So any
server that shares the folder can resume it.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from tenuto.api.model import LoadedModel
from tenuto.api.reply import Reply
from tenuto.core.errors import ModelFileError, StorageError
from tenuto.core.events import Done
from tenuto.core.files import MALFORMED, atomic_write, writing
from tenuto.engine.saving import paused_store
from tenuto.formats import wire
from tenuto.server.config import MAX_CHOICES
from tenuto.server.errors import HttpError
from tenuto.server.replies import ReplyFormat
from tenuto.server.requests.transcript import Entry, RequestSpec

VERSION = 1
GONE = "This generation has ended on another server, or expired."

_SPEC = TypeAdapter(RequestSpec)


class DamagedRecordError(HttpError):
    def __init__(self) -> None:
        super().__init__(
            409,
            "The server's record of this generation cannot be read. DELETE it to free its id. "
            "On the server's machine, `tenuto.paused()` still finds the generation.",
        )


class PausedRequest(NamedTuple):
    spec: RequestSpec
    entries: list[Entry]
    files: Mapping[int, Path]  # of the choices that have not ended


def write(stored: PausedRequest) -> None:
    record = {
        "version": VERSION,
        "terms": _SPEC.dump_python(stored.spec, by_alias=True),
        "entries": [[choice, wire.encode(event)] for choice, event in stored.entries],
        "files": [[choice, path.name] for choice, path in stored.files.items()],
    }
    path = _path(stored.spec.id)
    with writing(path):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic_write(path, private=True) as file:
        file.write(json.dumps(record).encode())
    paused_store.sweep(path.parent.iterdir())


def read(generation_id: str) -> PausedRequest | None:
    """None if there is none, or its generation has ended or expired meanwhile."""
    return _read(_path(generation_id))


def read_all() -> list[PausedRequest]:
    """Leaves out the records that cannot be read."""
    found = []
    for path in _path("").parent.glob("*.json"):
        with suppress(HttpError):
            found.append(_read(path))
    return list(filter(None, found))


def restore(files: Mapping[int, Path], model: LoadedModel, choice: int) -> Reply:
    if not files[choice].exists():
        raise HttpError(404, GONE)
    try:
        return model.restore(files[choice])
    except ModelFileError as error:
        raise HttpError(
            409,
            f"{model.name}, or a model of its team, has other weights now than this generation "
            "was made with. Give the name back to those and resume it, or cancel it.",
        ) from error
    except StorageError as error:
        raise HttpError(409, str(error)) from error


def delete(generation_id: str, reason: str) -> None:
    """Deletes the record, which frees the id. The files of its generations stay."""
    path = _path(generation_id)
    paused_store.delete(path, reason)
    with suppress(OSError):
        path.with_suffix(".lock").unlink()


@contextmanager
def claimed(generation_id: str) -> Iterator[None]:
    """A lock that a server holds while it works on the request, so that no other does too."""
    lock = FileLock(_path(generation_id).with_suffix(".lock"), thread_local=False)
    with writing(lock.lock_file), suppress(Timeout):
        lock.acquire(timeout=0)
    if not lock.is_locked:
        raise HttpError(409, "Another server has resumed this generation. Ask that one.")
    try:
        yield
    finally:
        lock.release()


def _read(path: Path) -> PausedRequest | None:
    try:
        record = json.loads(path.read_bytes())
        if record["version"] > VERSION:
            raise HttpError(409, "This generation was paused by a newer Tenuto. Upgrade this one.")
        stored = PausedRequest(
            _SPEC.validate_python(record["terms"]),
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
        raise DamagedRecordError from error
    if stored.spec.reply_format not in ReplyFormat.by_name or not _is_whole(stored):
        raise DamagedRecordError
    return stored if all(file.exists() for file in stored.files.values()) else None


def _is_whole(stored: PausedRequest) -> bool:
    """Whether each choice has either ended or has a file."""
    ended = {choice for choice, event in stored.entries if isinstance(event, Done)}
    choices = range(min(stored.spec.choices, MAX_CHOICES + 1))
    return sorted([*ended, *stored.files]) == list(choices) and all(
        choice in choices for choice, _ in stored.entries
    )


def _path(generation_id: str) -> Path:
    """An id lets its holder read the answer, so a listing of the folder does not show it."""
    name = hashlib.sha256(generation_id.encode(errors="replace")).hexdigest()[:32]
    return paused_store.folder() / "requests" / f"{name}.json"
