"""Finds the limits that a container or a service manager has set, in cgroup v1 or v2."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/")  # tests put recorded files under another

_COUNT = re.compile(r"([^\s:]+):?[ \t]+(\d+)( kB)?$", re.MULTILINE)


def groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's group and of its ancestors: the limits of each apply."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(name.lstrip("/"))
            for ancestor in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / ancestor


def read_words(path: Path) -> tuple[str, ...]:
    """The words in a file, or none if it cannot be read."""
    try:
        return tuple(path.read_text().split())
    except OSError:
        return ()


def read_counts(path: Path) -> dict[str, int]:
    """A file with a name and a number on each line, such as meminfo. `kB` become bytes."""
    try:
        text = path.read_text(errors="replace")
    except OSError:
        return {}
    return {name: int(count) * (1024 if unit else 1) for name, count, unit in _COUNT.findall(text)}
