"""Stops an action on a store at each of its steps: by SIGKILL, or with a full disk.

A step is a call that may change the disk. Run as a module, this is the process that gets killed:
it imports everything once, and forks for each death.
"""

import errno
import io
import itertools
import os
import pickle
import shutil
import signal
import ssl
import sys
from contextlib import contextmanager
from functools import cache

from tenuto.store import Store

_NEED_SPACE = {"open", "write", "flush", "fsync", "mkdir", "link", "rename", "replace"}
_CHANGES = _NEED_SPACE | {"close", "truncate", "unlink", "rmdir"}


def sizes(home):
    """Of each file, and None for each folder."""
    found = {}
    for entry in os.scandir(home):
        found[entry.name] = None if entry.is_dir() else entry.stat().st_size
        if entry.is_dir():
            found |= {f"{entry.name}/{name}": size for name, size in sizes(entry).items()}
    return found


@contextmanager
def before_each_step(hook):
    """Calls `hook(name)` in this thread. What it raises, the step raises."""

    def profile(frame, event, function):
        if event == "c_call" and function.__name__ in _CHANGES:
            owner = getattr(function, "__self__", None)
            is_file = isinstance(owner, io.BufferedWriter | io.BufferedRandom)
            creates = function is open and frame.f_locals.get("mode") not in ("r", "rb")
            if is_file or creates or function is getattr(os, function.__name__, None):
                hook(function.__name__)

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


@contextmanager
def full_disk(step):
    """Yields a list, which stays empty if the block has fewer steps."""
    steps, failed = itertools.count(), []

    def hook(name):
        if name in _NEED_SPACE and next(steps) == step:
            failed.append(name)
            raise OSError(errno.ENOSPC, "No space left on device")

    with before_each_step(hook):
        yield failed


def _is_killed(action, home, step):
    """Only steps that follow a change count, since the others leave the same disk behind."""
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, -signal.SIGKILL)
        return code != 0
    seen = [sizes(home)]

    def hook(name):
        if (now := sizes(home)) != seen[-1]:
            seen.append(now)
        if len(seen) > step:
            os.kill(os.getpid(), signal.SIGKILL)

    with before_each_step(hook):
        action(Store(home))
    os._exit(0)


def _killed_homes(action, home, stride):
    action(Store(shutil.copytree(home, f"{home}-imports")))
    for step in itertools.count(1, stride):
        copy = shutil.copytree(home, home.with_name(f"killed-{step}"))
        if not _is_killed(action, copy, step):
            return
        yield copy


if __name__ == "__main__":
    ssl.create_default_context = cache(ssl.create_default_context)
    while sys.stdin.buffer.peek():
        environment, *arguments = pickle.load(sys.stdin.buffer)
        os.environ.update(environment)
        pickle.dump(list(_killed_homes(*arguments)), sys.stdout.buffer)
        sys.stdout.flush()
