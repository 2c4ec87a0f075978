"""Finds the limits that a container or a service manager has set, in cgroup v1 or v2."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/")  # tests put recorded files under another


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
    """Nothing, if the file cannot be read."""
    try:
        return tuple(path.read_text().split())
    except OSError:
        return ()
