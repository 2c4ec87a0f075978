"""A checkpoint folder: its JSON files, and its tensors, which stay on disk until rows are read."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tenuto.core.errors import ModelFileError, StorageError, UnsupportedModelError
from tenuto.core.files import MALFORMED, encoding_of
from tenuto.formats.header import Seekable
from tenuto.store.convert.tensors import Floats, spans

INDEX = "model.safetensors.index.json"
POOLING = "1_Pooling/config.json"
PREPROCESSOR = "preprocessor_config.json"
SIDE_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    POOLING,
    PREPROCESSOR,
    INDEX,
)
FETCH_AGAIN = "Download the checkpoint again."

_FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_DTYPES = _FLOATS | {"I8": "i1", "U8": "u1", "F8_E4M3": "u1", "I32": "<i4", "I64": "<i8"}
_LFS_POINTER = b"version https://git-lfs"
_MAX_HEADER_BYTES = 2**27


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A tensor on disk. The safetensors package cannot read BF16 to NumPy, or without mmap."""

    name: str
    path: Path
    offset_bytes: int
    dtype: str
    shape: tuple[int, ...]
    exact_types: None = None

    def rows(self, start: int, stop: int) -> Floats:
        return self.floats(self.raw(start, stop))

    def blocks(self, start: int, stop: int, kind: object) -> NoReturn:
        raise ValueError(f"{self.name} is not quantized")

    def raw(self, start: int, stop: int) -> NDArray[Any]:
        """Rows, as they are stored. A vector is one row."""
        width = math.prod(self.shape[-1:])
        return self._read([start * width], (stop - start) * width).reshape(stop - start, width)

    def raw_columns(self, start: int, stop: int, matrix: int = 0) -> NDArray[Any]:
        """Those of one matrix, if the tensor has several."""
        height, width = self.shape[-2:]
        rows = range(matrix * height, (matrix + 1) * height)
        if stop - start == width:
            return self.raw(rows.start, rows.stop)
        return self._read([row * width + start for row in rows], stop - start)

    def floats(self, raw: NDArray[Any]) -> Floats:
        if self.dtype not in _FLOATS:
            raise _unsupported_type(self)
        if self.dtype == "BF16":  # the upper half of a float32
            return self.finite((raw.astype(np.uint32) << 16).view(np.float32))
        return self.finite(raw.astype(np.float32))

    def finite(self, values: Floats) -> Floats:
        if not np.isfinite(values).all():
            raise ModelFileError(f"{self.name} in {self.path} holds NaN or infinity. {FETCH_AGAIN}")
        return values

    def _read(self, starts: list[int], count: int) -> NDArray[Any]:
        values = np.empty((len(starts), count), _DTYPES[self.dtype])
        with reading(self.path), self.path.open("rb") as file:
            for start, row in zip(starts, values, strict=True):
                file.seek(self.offset_bytes + start * values.itemsize)
                if file.readinto(row.data) < row.nbytes:
                    raise ValueError("the file has been cut short")
        return values


@dataclass(frozen=True)
class Transposed:
    """A stack of matrices, each with its rows and columns swapped."""

    stored: StoredTensor
    exact_types: None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stored.shape[:-2], *self.stored.shape[:-3:-1])

    def rows(self, start: int, stop: int) -> Floats:
        each = self.shape[-2]
        parts = [self.stored.raw_columns(a, b, i).T for i, a, b in spans(start, stop, each)]
        return self.stored.floats(np.concatenate(parts))

    def blocks(self, start: int, stop: int, kind: object) -> NoReturn:
        self.stored.blocks(start, stop, kind)


@dataclass(frozen=True)
class SafetensorsCheckpoint:
    folder: Path

    def read_bytes(self, name: str) -> bytes | None:
        """The content of one of `SIDE_FILES`, or None if it is absent."""
        path = self.folder / name
        if not path.exists():
            return None
        with reading(path):
            content = path.read_bytes()
        _refuse_pointer(path, content)
        return content

    def read_text(self, name: str) -> str:
        """The text of one of `SIDE_FILES`, empty if the file is absent."""
        content = self.read_bytes(name) or b""
        with reading(self.folder / name):
            return content.decode(encoding_of(content)).replace("\r\n", "\n")

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in one of `SIDE_FILES`, empty if the file is absent."""
        content = self.read_bytes(name)
        with reading(self.folder / name):
            return {} if content is None else {**json.loads(content)}

    @cached_property
    def shards(self) -> list[Path]:
        names = [path.name for path in self.folder.glob("*.safetensors")]
        with reading(self.folder / INDEX):
            chosen = weight_files(names, self.read_json(INDEX))
        if not chosen:
            raise ModelFileError(
                f"{self.folder} has no .safetensors files, the only kind that Tenuto converts. "
                "Use a safetensors or GGUF build of the model."
            )
        return [self.folder / name for name in chosen]

    def tensors(self) -> dict[str, StoredTensor]:
        return {tensor.name: tensor for shard in self.shards for tensor in _list_tensors(shard)}


def weight_files(names: Iterable[str], index: Mapping[str, Any]) -> list[str]:
    """The files to convert. Some checkpoints hold the weights twice, so an index decides."""
    indexed = {Path(name).name for name in index.get("weight_map", {}).values()}
    found = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    return sorted(indexed or [name for name in found if name.startswith("model")] or found)


def parse_header(path: Path, file: Seekable) -> list[StoredTensor]:
    """The tensors of a safetensors file, which may still be on the hub.

    The safetensors package opens only whole files, and tells no offsets.
    """
    file.seek(0)
    data_start = 8 + int.from_bytes(file.read(8), "little")
    if not 8 < data_start < _MAX_HEADER_BYTES:
        raise ModelFileError(f"{path} is not a safetensors file. Choose another repository.")
    return [
        StoredTensor(
            name,
            path,
            data_start + entry["data_offsets"][0],
            entry["dtype"],
            tuple(map(int, entry["shape"])),
        )
        for name, entry in json.loads(file.read(data_start - 8)).items()
        if name != "__metadata__"
    ]


def _list_tensors(path: Path) -> Iterator[StoredTensor]:
    if not path.exists():
        raise ModelFileError(f"The shard {path} is missing. {FETCH_AGAIN}")
    with reading(path), path.open("rb") as file:
        _refuse_pointer(path, file.read(len(_LFS_POINTER)))
        safe_open(path, "numpy")  # checks that the header describes the file exactly
        tensors = parse_header(path, file)
    for tensor in tensors:
        if tensor.name.endswith("embeddings.position_ids"):  # 0, 1, 2 and so on
            continue
        if tensor.dtype not in _DTYPES:
            raise _unsupported_type(tensor)
        yield tensor


def _unsupported_type(tensor: StoredTensor) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{tensor.name:.80} in {tensor.path} is stored as {tensor.dtype}, which Tenuto cannot "
        "convert. Use the unquantized checkpoint, or a GGUF build."
    )


def _refuse_pointer(path: Path, content: bytes) -> None:
    if content.startswith(_LFS_POINTER):
        raise ModelFileError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read or parse `path` into an error that says what to do."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot read {path}: {error.strerror or error}. Check the file and its permissions."
        ) from error
    except json.JSONDecodeError as error:
        raise ModelFileError(
            f"{path} is cut off, or is not JSON at line {error.lineno} ({error.msg}). "
            "Correct it, or download it again."
        ) from error
    except UnicodeDecodeError as error:
        raise ModelFileError(
            f"{path} is cut off, or is not UTF-8 text. Save it as UTF-8, or download it again."
        ) from error
    except (SafetensorError, *MALFORMED) as error:
        raise ModelFileError(f"{path} is cut off or damaged. {FETCH_AGAIN}") from error
