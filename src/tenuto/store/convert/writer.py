"""Streams a plan into a GGUF, a few megabytes at a time.

The same plan and shards always give the same bytes, and they are only ever appended to
TARGET.partial. TARGET.journal says how many of them have reached the disk. So a later run can cut
the file back to that length and go on, whatever stopped this one.
"""

import hashlib
import json
import math
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType, GGUFWriter

from tenuto.core.errors import ModelFileError, StorageError, UnsupportedModelError
from tenuto.core.events import Notice, Progress, Report
from tenuto.core.files import writing
from tenuto.core.units import format_bytes
from tenuto.hardware.cpu import default_threads
from tenuto.store.convert.conversion import Conversion
from tenuto.store.convert.selection import Selection, Tensor

CHUNK_VALUES = 2**20
SYNC_BYTES = 32 * 2**20

Chunk: TypeAlias = Callable[[], bytes]


@dataclass
class _Position:
    """A point in one particular conversion, after a whole number of chunks."""

    fingerprint: str
    chunks: int = 0
    header_bytes: int = 0
    data_bytes: int = 0

    @property
    def file_bytes(self) -> int:
        return self.header_bytes + self.data_bytes


def write(plan: Conversion, target: Path, report: Report) -> None:
    unfinished = target.with_name(f"{target.name}.partial")
    journal = target.with_name(f"{target.name}.journal")
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        position = _resume(plan, unfinished, journal) or _start(plan, unfinished, journal)
        if position.chunks:
            report(Notice("Resuming an interrupted conversion."))
        try:
            with unfinished.open("ab") as file:
                _append_tensors(plan, file, position, journal, report)
        except (ModelFileError, UnsupportedModelError):  # resuming would meet the same values
            journal.unlink(missing_ok=True)
            unfinished.unlink()
            raise
        journal.unlink()
        unfinished.replace(target)


def _resume(plan: Conversion, unfinished: Path, journal: Path) -> _Position | None:
    with suppress(FileNotFoundError, ValueError, TypeError):  # a torn journal is no journal
        position = _Position(**json.loads(journal.read_bytes()))
        on_disk = position.file_bytes <= unfinished.stat().st_size
        if on_disk and position.fingerprint == _fingerprint(plan):
            os.truncate(unfinished, position.file_bytes)
            return position
    return None


def _start(plan: Conversion, unfinished: Path, journal: Path) -> _Position:
    journal.unlink(missing_ok=True)
    with closing(GGUFWriter(unfinished, plan.mix.architecture)) as header:
        for key, value in plan.metadata.items():
            if isinstance(value, bytearray):  # bytes would be taken for text
                header.add_array(key, bytes(value))
                continue
            kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            header.add_key_value(key, value, kind)
        for tensor in plan.tensors:
            float32 = np.dtype(np.float32)  # says that the shape counts values, not bytes
            header.add_tensor_info(
                tensor.name, tensor.shape, float32, tensor.size_bytes, tensor.kind
            )
        header.write_header_to_file()
        header.write_kv_data_to_file()
        header.write_ti_data_to_file()
    header_bytes = _aligned(unfinished.stat().st_size)
    os.truncate(unfinished, header_bytes)
    return _Position(_fingerprint(plan), header_bytes=header_bytes)


def _fingerprint(plan: Conversion) -> str:
    layout = [(tensor.name, tensor.shape, tensor.kind) for tensor in plan.tensors]
    computed = [t.source.tobytes() for t in plan.tensors if isinstance(t.source, np.ndarray)]
    shards = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in plan.shards]
    inputs = (plan.mix.architecture, plan.metadata, layout, computed, shards, CHUNK_VALUES)
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def _append_tensors(
    plan: Conversion, file: BinaryIO, position: _Position, journal: Path, report: Report
) -> None:
    task = f"Converting to {plan.file_type.name.partition('_')[2]}"
    total_bytes = sum(_aligned(tensor.size_bytes) for tensor in plan.tensors)
    _check_space(journal.parent, total_bytes - position.data_bytes)
    chunks = (chunk for tensor in plan.tensors for chunk in _chunks(tensor))
    synced_bytes = position.data_bytes
    threads = default_threads()
    with ThreadPoolExecutor(threads, "tenuto-convert") as pool:
        for data in _in_order(pool, islice(chunks, position.chunks, None), ahead=2 * threads):
            report(Progress(task, position.data_bytes, total_bytes))
            file.write(data)
            position.chunks += 1
            position.data_bytes += len(data)
            if position.data_bytes - synced_bytes >= SYNC_BYTES:
                _sync(file, position, journal)
                synced_bytes = position.data_bytes
    _sync(file, position, journal)
    report(Progress(task, total_bytes, total_bytes))


def _check_space(folder: Path, needed_bytes: int) -> None:
    free_bytes = shutil.disk_usage(folder).free
    if free_bytes < needed_bytes:
        raise StorageError(
            f"Converting needs {format_bytes(needed_bytes)} in {folder}, and the disk has "
            f"{format_bytes(free_bytes)} free. Free some space, and repeat the command to go on."
        )


def _sync(file: BinaryIO, position: _Position, journal: Path) -> None:
    file.flush()
    os.fsync(file.fileno())
    draft = journal.with_name(f"{journal.name}.new")
    draft.write_bytes(json.dumps(asdict(position)).encode())
    draft.replace(journal)


def _chunks(tensor: Tensor) -> Iterator[Chunk]:
    if isinstance(tensor.source, Selection):
        rows = tensor.source.rows().ravel()
        step = max(1, CHUNK_VALUES * len(rows) // math.prod(tensor.shape))
        for start in range(0, len(rows), step):
            yield partial(tensor.source.encode, rows[start : start + step], tensor.kind)
    else:
        yield tensor.source.tobytes
    if padding := _aligned(tensor.size_bytes) - tensor.size_bytes:
        yield partial(bytes, padding)


def _in_order(pool: ThreadPoolExecutor, chunks: Iterable[Chunk], ahead: int) -> Iterator[bytes]:
    """Like `pool.map`, but only `ahead` chunks wait in memory for a slow disk."""
    pending: deque[Future[bytes]] = deque()
    for chunk in chunks:
        pending.append(pool.submit(chunk))
        if len(pending) > ahead:
            yield pending.popleft().result()
    for future in pending:
        yield future.result()


def _aligned(size_bytes: int) -> int:
    return GGUFWriter.ggml_pad(size_bytes, GGUF_DEFAULT_ALIGNMENT)
