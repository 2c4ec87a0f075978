"""What a process must know after `os.fork`, as `multiprocessing` uses it.

The child has a copy of the parent's memory, but none of its other threads, and a lock that one of
those held stays locked for ever. So a module renews its own locks with `in_child`, and an object
that has threads or locks refuses the child through its `OwningProcess`.
"""

import os
import sys
import threading
from collections.abc import Callable
from functools import cached_property

from tenuto.core.errors import EngineError

_depth = 0  # the forks between the first process and this one


class OwningProcess:
    """The process that made an object."""

    def __init__(self) -> None:
        self._depth = _depth

    @property
    def is_here(self) -> bool:
        return self._depth == _depth

    def check(self) -> None:
        if not self.is_here:
            raise EngineError(
                "A model and its replies work only in the process that loaded it, and this one is "
                "a fork of that. Load the model in this process, or share one through "
                "`tenuto serve` and tenuto.connect."
            )


def in_child(renew: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=renew)


def around(before: Callable[[], object], after: Callable[[], object]) -> None:
    """`after` runs in both processes."""
    if sys.platform != "win32":
        os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)


def unlock_cached_properties(kind: type) -> None:
    """Renews the lock that, in Python 3.11, each `cached_property` has for all instances."""
    for member in vars(kind).values():
        if isinstance(member, cached_property) and "lock" in vars(member):
            vars(member)["lock"] = threading.RLock()


def _count() -> None:
    global _depth
    _depth += 1


in_child(_count)
