"""A device other than the CPU, and how much of its memory may be used."""

from dataclasses import dataclass
from typing import Literal

_MOST_MARGIN_BYTES = 2**30


@dataclass(frozen=True, slots=True)
class Device:
    """A GPU, or what a worker offers."""

    name: str
    description: str
    kind: Literal["gpu", "rpc"]
    total_bytes: int
    free_bytes: int

    @property
    def usable_bytes(self) -> int:
        """Drivers allocate for themselves as they go, and so does a desktop."""
        return max(0, self.free_bytes - min(_MOST_MARGIN_BYTES, self.total_bytes // 6))
