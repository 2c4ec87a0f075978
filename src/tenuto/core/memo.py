"""A cache on disk for what is slow to find out, such as a file's hash or this machine's speed.

An answer is filed under a question and the identity of the files that it is about, so it is
forgotten when one of them changes. Questions and answers are JSON, and a question should name the
version of the code that answers it. Losing a memo costs only the time to find the answer again.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tenuto.core.errors import StorageError
from tenuto.core.files import atomic_write, home


def remembered(question: object, files: list[os.stat_result], answer: Callable[[], Any]) -> Any:
    """The stored answer. If there is none, calls `answer` and stores what it returns."""
    if (value := recall(question, files)) is None:
        remember(question, files, value := answer())
    return value


def recall(question: object, files: Iterable[os.stat_result] = ()) -> Any:
    """The stored answer, or None."""
    with suppress(OSError, ValueError):
        return json.loads(_path(question, files).read_bytes())
    return None


def remember(question: object, files: Iterable[os.stat_result], value: object) -> None:
    """Stores an answer, in place of any earlier one."""
    path = _path(question, files)
    with suppress(OSError, StorageError):  # a read-only home is no reason not to run
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(json.dumps(value).encode())


def _path(question: object, files: Iterable[os.stat_result]) -> Path:
    identity = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in files]
    key = hashlib.sha256(json.dumps([question, identity]).encode()).hexdigest()
    return home() / "memos" / f"{key[:32]}.json"
