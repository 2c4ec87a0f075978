"""Reading what people write, and writing so that a crash or a full disk damages nothing."""

import codecs
import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeAlias

from tenuto.errors import StorageError

StrPath: TypeAlias = str | os.PathLike[str]

_MAX_TEXT_BYTES = 2**28


def home() -> Path:
    """The folder that holds Tenuto's data. It may not exist yet."""
    if chosen := os.environ.get("TENUTO_HOME"):
        return expand(chosen)
    import platformdirs

    return platformdirs.user_data_path("tenuto", appauthor=False)


def expand(path: StrPath) -> Path:
    """The absolute path, with `~` expanded if it names a user. Links are not followed."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 - Path's raises on `~nobody`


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
            return text.replace("\r\n", "\n")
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
        draft = target.with_name(f"{target.name[:48]}.{os.urandom(4).hex()}.tmp")
        try:
            opener = partial(os.open, mode=0o600 if private else 0o666)
            with open(draft, "xb", opener=opener) as file:
                with suppress(OSError):
                    draft.chmod(0o600 if private else target.stat().st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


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
