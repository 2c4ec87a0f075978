"""Remembers what is slow to find out about files. Losing a memo costs only that time again."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tenuto.core.errors import StorageError
from tenuto.core.files import atomic_write, home


def remembered(question: object, files: Iterable[os.stat_result], answer: Callable[[], Any]) -> Any:
    """`question` and the answer are JSON. A question names the version of the code that answers."""
    memo = _path(question, files)
    with suppress(OSError, ValueError):
        return json.loads(memo.read_bytes())

    value = answer()
    with suppress(OSError, StorageError):  # a read-only home is no reason not to run
        memo.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(memo) as file:
            file.write(json.dumps(value).encode())
    return value


def recalled(question: object, files: Iterable[os.stat_result]) -> Any:
    """The answer that `remembered` has, or None."""
    with suppress(OSError, ValueError):
        return json.loads(_path(question, files).read_bytes())
    return None


def _path(question: object, files: Iterable[os.stat_result]) -> Path:
    identity = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in files]
    key = hashlib.sha256(json.dumps([question, identity]).encode()).hexdigest()
    return home() / "memos" / f"{key[:32]}.json"
