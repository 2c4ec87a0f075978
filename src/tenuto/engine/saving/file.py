"""The file of a saved generation.

    "TENUTOGN" | version: u32 | bytes of the record: u64 | its CRC-32: u32 | record | KV state

The record is JSON, and is all that a generation needs. The state only saves time, so it has a
checksum of its own, and losing it loses nothing else.

The module `record` is imported on first use, since pydantic would slow down every load.
"""

import os
import re
import struct
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tenuto.core.errors import StorageError
from tenuto.core.files import MALFORMED, StrPath, atomic_write, expand
from tenuto.core.model import State
from tenuto.core.sequence import Sequence
from tenuto.core.urls import public
from tenuto.engine.saving.origin import Origin

if TYPE_CHECKING:
    from tenuto.engine.saving.record import StateRecord

VERSION = 3  # 2 had no images, adapter, `user`, `trigger`, `system_tokens` or `message_ends`

_MAGIC = b"TENUTOGN"
_HEAD = struct.Struct("<8sIQI")


@dataclass(frozen=True, slots=True)
class Saved:
    """A saved generation, without its KV state."""

    path: Path
    origin: Origin
    sequence: Sequence
    _state: "StateRecord | None"
    _state_offset: int

    @property
    def text(self) -> str:
        """The answer so far."""
        return self.sequence.text

    @property
    def has_state(self) -> bool:
        return self._state is not None

    def read_state(self) -> State | None:
        """The KV state, or None if the file has none or it is damaged."""
        if not (record := self._state):
            return None
        try:
            with self.path.open("rb") as file:
                if os.fstat(file.fileno()).st_size != self._state_offset + record.size_bytes:
                    return None
                file.seek(self._state_offset)
                data = file.read()
        except OSError:
            return None
        return (
            State(record.tokens, data, record.adapter) if zlib.crc32(data) == record.crc32 else None
        )


def write_saved(path: StrPath, origin: Origin, sequence: Sequence, state: State | None) -> None:
    """Writes the file whole or not at all, and lets only this user read it."""
    from tenuto.engine.saving.record import StateRecord, encode

    origin = replace(origin, partners={public(k): v for k, v in origin.partners.items()})
    summary = None
    if state:
        summary = StateRecord(state.tokens, len(state.data), zlib.crc32(state.data), state.adapter)
    encoded = encode(origin, sequence, summary)
    with atomic_write(path, private=True) as file:
        file.write(_HEAD.pack(_MAGIC, VERSION, len(encoded), zlib.crc32(encoded)) + encoded)
        file.write(state.data if state else b"")


def is_saved(start: bytes) -> bool:
    return start.startswith(_MAGIC)


def read_saved(path: StrPath) -> Saved:
    from tenuto.engine.saving.record import decode

    try:
        encoded = _read_record(path)
        return Saved(expand(path), *decode(encoded), _HEAD.size + len(encoded))
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (*MALFORMED, struct.error, re.error) as error:
        raise StorageError(f"{path} is damaged. Restore it from a backup, if any.") from error


def _read_record(path: StrPath) -> bytes:
    with expand(path).open("rb") as file:
        head = file.read(_HEAD.size)
        if not is_saved(head):
            raise StorageError(f"{path} is not a saved generation. Those come from `reply.save`.")
        _, version, size_bytes, crc32 = _HEAD.unpack(head)
        if version > VERSION:
            raise StorageError(
                f"{path} is in format {version}, and this Tenuto reads up to {VERSION}. Upgrade it."
            )
        encoded = file.read(min(size_bytes, os.fstat(file.fileno()).st_size))
    if zlib.crc32(encoded) != crc32:
        raise ValueError("the checksum is wrong")
    return encoded
