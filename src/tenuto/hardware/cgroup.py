"""Finds the limits that a container or a service manager has set, in cgroup v1 or v2."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/")  # tests put recorded files under another

_COUNT = re.compile(r"([^\s:]+):?[ \t]+(\d+)( kB)?$", re.MULTILINE)


def groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's group and of its ancestors: the limits of each apply."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(name.lstrip("/"))
            for ancestor in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / ancestor


def read_text(path: Path) -> str:
    """A file of /proc or /sys, without the space around it. "" if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_counts(path: Path) -> dict[str, int]:
    """A file with a name and a number on each line, such as meminfo. `kB` become bytes."""
    found = _COUNT.findall(read_text(path))
    return {name: int(count) * (1024 if unit else 1) for name, count, unit in found}
