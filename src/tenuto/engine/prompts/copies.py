"""Named bytes. The latest are in RAM, and the others on disk."""

from collections import OrderedDict
from time import perf_counter

from tenuto.core.model import Data
from tenuto.engine.prompts.folder import PromptFolder

DISK_BYTES_PER_SECOND = 5e8  # until reads have been timed

_RAM_BYTES_PER_SECOND = 4e9
_TIMED_BYTES = 2**22  # a smaller read says little about the disk


class Copies:
    def __init__(self, folder: PromptFolder, most_bytes: int) -> None:
        self.folder, self._most_bytes = folder, most_bytes
        self.in_ram_bytes = 0
        self._in_ram = OrderedDict[str, Data]()  # longest unused first
        self._disk_speed = DISK_BYTES_PER_SECOND

    def names(self) -> set[str]:
        return self.folder.names() | self._in_ram.keys()

    def is_in_ram(self, name: str) -> bool:
        return name in self._in_ram

    def touch(self, name: str) -> bool:
        """Notes a use, and says whether there is such a copy."""
        if name not in self._in_ram:
            return self.folder.touch(name)
        self._in_ram.move_to_end(name)
        return True

    def seconds_for(self, name: str, size_bytes: int) -> float:
        return size_bytes / (_RAM_BYTES_PER_SECOND if name in self._in_ram else self._disk_speed)

    def get(self, name: str) -> Data | None:
        if name in self._in_ram:
            return self._in_ram[name]
        began, data = perf_counter(), self.folder.read(name)
        if data and len(data) >= _TIMED_BYTES:  # one slow read must not count for much
            speed = len(data) / (perf_counter() - began)
            self._disk_speed = max(self._disk_speed / 2, (self._disk_speed * speed) ** 0.5)
        return data

    def put(self, name: str, data: Data) -> None:
        self._in_ram[name] = data
        self.in_ram_bytes += len(data)
        while self.in_ram_bytes > self._most_bytes:
            self.move_to_disk(next(iter(self._in_ram)))

    def move_to_disk(self, name: str) -> bool:
        """False if it is lost, as on a full disk."""
        data = self._take(name)
        return self.folder.touch(name) or (data is not None and self.folder.write(name, data))

    def delete(self, name: str) -> None:
        self._take(name)
        self.folder.delete(name)

    def clear(self) -> None:
        self._in_ram.clear()
        self.in_ram_bytes = 0
        self.folder.clear()

    def _take(self, name: str) -> Data | None:
        data = self._in_ram.pop(name, None)
        self.in_ram_bytes -= len(data or b"")
        return data
