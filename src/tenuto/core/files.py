"""Reading what people write, and writing so that a crash or a full disk damages nothing."""

import codecs
import errno
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeAlias

from tenuto.core.errors import StorageError

StrPath: TypeAlias = str | os.PathLike[str]

# The errors that code raises when it reads JSON of an unexpected structure.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)

_MAX_TEXT_BYTES = 2**28
_TEMPORARY_SUFFIX = ".tenuto.tmp"
_ANY_TEMPORARY = f"*.{'[0-9a-f]' * 8}{_TEMPORARY_SUFFIX}"
_TEMPORARY_SECONDS = 24 * 3600  # an older temporary file was left by a killed process
_NOT_ON_WINDOWS = re.compile(
    r'[<>:"|?*]|^(?=(?:con|prn|aux|nul|com\d|lpt\d) *(?:\.|$)).', re.IGNORECASE
)


def home() -> Path:
    """The folder that holds Tenuto's data. It may not exist yet."""
    if chosen := os.environ.get("TENUTO_HOME"):
        return expand(chosen)
    import platformdirs

    return platformdirs.user_data_path("tenuto", appauthor=False)


def expand(path: StrPath) -> Path:
    """The absolute path, with `~` expanded if it names a user. Links are not followed."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 - Path's raises on `~nobody`


def could_be_path(text: str) -> bool:
    """False for text that makes system calls raise a `ValueError`, and not an `OSError`."""
    try:
        return b"\0" not in os.fsencode(text)
    except UnicodeError:
        return False


def file_name(name: str) -> str:
    """`name`, with %XX for what Windows would take for a drive, a wildcard or a device."""
    if sys.platform == "win32":
        return _NOT_ON_WINDOWS.sub(lambda found: f"%{ord(found[0]):02X}", name)
    return name


def encoding_of(data: bytes) -> str:
    """UTF-16 if a byte order mark says so, else UTF-8. Either codec drops the mark."""
    return "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def read_text(path: StrPath) -> str:
    """The text of a UTF-8 or UTF-16 file, without a byte order mark, and with `\\n` line ends."""
    try:
        with expand(path).open("rb") as file:
            data = file.read(_MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > _MAX_TEXT_BYTES:
        raise StorageError(f"{path} is too large to be a text file. Check the path.")
    with suppress(UnicodeDecodeError):
        text = data.decode(encoding_of(data))
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise StorageError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.")


@contextmanager
def atomic_write(path: StrPath, *, private: bool = False) -> Iterator[BinaryIO]:
    """A file that replaces `path` when the block ends. After an error, `path` is as it was.

    It has the permissions of the file that it replaces, or if `private`, the user's alone.
    """
    target = Path(os.path.realpath(expand(path)))  # write through a link, not over it
    with writing(path):
        if target.exists() and not target.is_file():
            raise StorageError(f"Cannot write {path}: it is not a file. Choose another name.")
        delete_old_drafts(target.parent)
        temporary = target.with_name(f"{target.name[:48]}.{os.urandom(4).hex()}{_TEMPORARY_SUFFIX}")
        try:
            opener = partial(os.open, mode=0o600 if private else 0o666)
            with open(temporary, "xb", opener=opener) as file:
                with suppress(OSError):
                    temporary.chmod(0o600 if private else target.stat().st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


def check_replaceable(path: StrPath, kind: str, is_of_kind: Callable[[bytes], object]) -> None:
    """Refuses a file that a write would destroy. `is_of_kind` is given its first 64 KiB."""
    target = expand(path)
    with writing(path):
        if not target.is_file():
            return
        with target.open("rb") as file:
            start = file.read(2**16)
    if start and not is_of_kind(start):
        raise StorageError(f"{path} exists and is not {kind}. Choose another name, or delete it.")


@contextmanager
def writing(path: StrPath) -> Iterator[None]:
    """Turns an `OSError` in the block into a `StorageError` about `path`."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            problem = "the disk is full. Free some space and try again."
        else:
            problem = f"{error.strerror or error}. Check the folder and its permissions."
        raise StorageError(f"Cannot write {path}: {problem}") from error


def delete_old_drafts(folder: Path) -> None:
    """Deletes the temporary files that `atomic_write` left in a process that was killed."""
    delete_old(folder.glob(_ANY_TEMPORARY), _TEMPORARY_SECONDS)


def delete_old(paths: Iterable[Path], seconds: float) -> None:
    """Deletes the files that have not been changed for `seconds`, as far as it can."""
    for path in paths:
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > seconds:
                path.unlink()
