"""What a GGUF file says about itself, read without loading the model.

    "GGUF" version | tensor count | key count | key, type, value ... | name, shape, type, offset ...
    padding to the alignment | tensor data

The file is untrusted: every length is checked against the bytes that are left before anything is
allocated for it. It is not mapped, since that would end the process if it were cut short meanwhile.
This runs at every start, so it needs only the standard library.
"""

import math
import os
import re
import stat
import struct
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from tenuto import _native
from tenuto.core.errors import ModelFileError, NotAModelError
from tenuto.core.units import format_bytes
from tenuto.formats import ollama_builds


class TensorType(NamedTuple):
    name: str
    block_weights: int
    block_bytes: int


# fmt: off
TENSOR_TYPES = {  # enum ggml_type
    0: TensorType("F32", 1, 4),           1: TensorType("F16", 1, 2),
    2: TensorType("Q4_0", 32, 18),        3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),        7: TensorType("Q5_1", 32, 24),
    8: TensorType("Q8_0", 32, 34),        9: TensorType("Q8_1", 32, 36),
    10: TensorType("Q2_K", 256, 84),      11: TensorType("Q3_K", 256, 110),
    12: TensorType("Q4_K", 256, 144),     13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),     15: TensorType("Q8_K", 256, 292),
    16: TensorType("IQ2_XXS", 256, 66),   17: TensorType("IQ2_XS", 256, 74),
    18: TensorType("IQ3_XXS", 256, 98),   19: TensorType("IQ1_S", 256, 50),
    20: TensorType("IQ4_NL", 32, 18),     21: TensorType("IQ3_S", 256, 110),
    22: TensorType("IQ2_S", 256, 82),     23: TensorType("IQ4_XS", 256, 136),
    24: TensorType("I8", 1, 1),           25: TensorType("I16", 1, 2),
    26: TensorType("I32", 1, 4),          27: TensorType("I64", 1, 8),
    28: TensorType("F64", 1, 8),          29: TensorType("IQ1_M", 256, 56),
    30: TensorType("BF16", 1, 2),         34: TensorType("TQ1_0", 256, 54),
    35: TensorType("TQ2_0", 256, 66),     39: TensorType("MXFP4", 32, 17),
    40: TensorType("NVFP4", 64, 36),      41: TensorType("Q1_0", 128, 18),
    42: TensorType("Q2_0", 64, 18),       43: TensorType("F8_E4M3", 1, 1),
}
FILE_TYPES = {  # enum llama_ftype
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K",
    11: "Q3_K_S", 12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S",
    17: "Q5_K_M", 18: "Q6_K", 19: "IQ2_XXS", 20: "IQ2_XS", 21: "Q2_K_S", 22: "IQ3_XS",
    23: "IQ3_XXS", 24: "IQ1_S", 25: "IQ4_NL", 26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S", 29: "IQ2_M",
    30: "IQ4_XS", 31: "IQ1_M", 32: "BF16", 36: "TQ1_0", 37: "TQ2_0", 38: "MXFP4_MOE", 39: "NVFP4",
    40: "Q1_0", 41: "Q2_0", 42: "F8_E4M3",
}
_SCALAR_FORMATS = {  # enum gguf_type
    0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d",
}
# fmt: on
STRING, ARRAY = 8, 9

_MAX_KEPT_ARRAY = 1024  # enough for one value per layer
_MAX_STRING_BYTES = 2**26  # some files embed a whole tokenizer.json
_MAX_STRINGS = 2**24  # in one array; a file of zeros is otherwise billions of empty ones
_MAX_DIMENSIONS = 4
_CHUNK_BYTES = 2**16
_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)
_AGAIN = "Download it again."


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """`shape` is in ggml's order, the row length first. `type` is a key of `TENSOR_TYPES`."""

    name: str
    shape: tuple[int, ...]
    type: int
    size_bytes: int
    offset_bytes: int = field(default=0, compare=False)  # in its file


@dataclass(frozen=True, slots=True)
class Header:
    """A whole model, over all its shards.

    In `metadata`, a short array of numbers is a tuple. Any other array is given as its length.
    """

    metadata: Mapping[str, Any]
    tensors: tuple[TensorInfo, ...]
    paths: tuple[Path, ...]
    # Where the file has each key's type and value, unless a repair has changed it.
    spans: Mapping[str, range] = field(default_factory=dict, compare=False)
    is_repaired: bool = False  # it is not the file's own, which llama.cpp would misread
    encoder_bytes: int = 0  # of an image encoder that a repair has left out, and that can be run

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])

    @property
    def size_bytes(self) -> int:
        """The size of the weights."""
        return sum(tensor.size_bytes for tensor in self.tensors)

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors)

    @property
    def quantization(self) -> str:
        """The name that the file declares, else the type that most of its bytes have."""
        if declared := FILE_TYPES.get(self.metadata.get("general.file_type", -1)):
            return declared
        sizes: Counter[str] = Counter()
        for tensor in self.tensors:
            sizes[TENSOR_TYPES[tensor.type].name] += tensor.size_bytes
        return max(sizes, key=sizes.__getitem__, default="unknown")

    def get(self, key: str, default: Any = None) -> Any:
        """The value of `<architecture>.<key>`."""
        return self.metadata.get(f"{self.architecture}.{key}", default)


class NoArchitectureError(ModelFileError, NotAModelError):
    """A GGUF of other data."""


class Seekable(Protocol):
    def seek(self, offset: int, whence: int = ..., /) -> int: ...
    def read(self, size_bytes: int, /) -> bytes: ...


def read_header(path: Path, opened: Mapping[Path, Seekable] = {}) -> Header:
    """Reads and checks the model in `path`, which may be any one of its shards.

    A path in `opened` is read from that file object, and need not be on the disk.
    """
    header = _read_file(path, opened)
    count = header.metadata.get("split.count", 1)
    if isinstance(count, int) and count > 1:
        header = _read_shards(path, count, opened)
    if not isinstance(header.metadata.get("general.architecture"), str):
        raise NoArchitectureError(
            f"{path} names no architecture, so it is not a model, but other data such as an "
            "importance matrix. Give the model's own file."
        )
    return header if header.paths[1:] else _repaired(header)


def read_unrepaired(path: Path) -> Header:
    return _read_file(path, {})


def shard_names(name: str) -> list[str]:
    """The file names of all the shards of a model, given one. Just `name` if it is no shard."""
    match = _SHARD_NAME.fullmatch(name)
    count = int(match[2]) if match else 0
    if not match or count < 2:
        return [name]
    return [f"{match[1]}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def _repaired(header: Header) -> Header:
    if "adapter.type" in header.metadata:
        return header
    tensors = {tensor.name: tensor for tensor in header.tensors}
    build = ollama_builds.Build(dict(header.metadata), dict(header.spans), tensors)
    ollama_builds.repair(build)
    metadata, kept = MappingProxyType(build.metadata), tuple(build.tensors.values())
    if build.metadata == dict(header.metadata) and kept == header.tensors:
        return header
    sees = header.architecture in ollama_builds.SEEING and "v.blk.0.attn_q.weight" in tensors
    sizes = (t.size_bytes for t in header.tensors if t.name.startswith(ollama_builds.ENCODER))
    return Header(metadata, kept, header.paths, build.spans, True, sum(sizes) if sees else 0)


def _read_shards(path: Path, count: int, opened: Mapping[Path, Seekable]) -> Header:
    paths = tuple(path.with_name(name) for name in shard_names(path.name))
    if len(paths) != count:
        raise ModelFileError(
            f"{path} is one of {count} shards, and its name does not lead to the others. "
            f"Name them NAME-00001-of-{count:05}.gguf and so on."
        )
    shards = []
    for index, shard in enumerate(paths):
        if not (shard in opened or shard.exists()):
            raise ModelFileError(
                f"Shard {index + 1} of {count} is missing: {shard}. Put all shards in one folder."
            )
        shards.append(_read_file(shard, opened))
        if shards[-1].metadata.get("split.no") != index:
            raise ModelFileError(f"{shard} is not shard {index + 1} of this model. {_AGAIN}")
    tensors = tuple(tensor for shard in shards for tensor in shard.tensors)
    if shards[0].metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise ModelFileError(f"The shards of {path} are not of one model. Download them again.")
    return Header(shards[0].metadata, tensors, paths)


def _read_file(path: Path, opened: Mapping[Path, Seekable]) -> Header:
    if path in opened:
        return _Parser(path, opened[path]).header()
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise ModelFileError(f"{path} is not a file. Give the path of a .gguf file.")
        with path.open("rb") as file:
            return _Parser(path, file).header()
    except OSError as error:
        raise ModelFileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _what_else(start: bytes) -> str:
    """Recognizes what people save as .gguf by mistake."""
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        return f"is empty. {_AGAIN}"
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model itself. Run `git lfs pull` in its repository."
    if text.startswith(b"<"):
        return "is a web page (HTML), not a model. Use the page's download link instead."
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "is in the old GGML format. Get a GGUF build of the model."
    if start[8:10] == b'{"':
        return "is a safetensors file. Give the folder that holds it and its config.json."
    return "is not a GGUF file. Check the path, or download it again."


class _Parser:
    def __init__(self, path: Path, file: Seekable) -> None:
        self._path = path
        self._file = file
        self._size_bytes = file.seek(0, os.SEEK_END)
        self._position = len(b"GGUF")

    def header(self) -> Header:
        start = self._read(0, min(256, self._size_bytes))
        if not start.startswith(b"GGUF"):
            raise ModelFileError(f"{self._path} {_what_else(start)}")
        self._check_version(self._number("I"))
        tensor_count, key_count = self._number("Q"), self._number("Q")
        self._require(tensor_count * 24 + key_count * 13)  # the least that each can take
        metadata, spans = {}, {}
        for _ in range(key_count):
            key = self._string()
            if not key or key in metadata:
                raise self._corrupt(f"the key {key!r:.80} is empty or repeated")
            first = self._position
            metadata[key] = self._value(self._number("I"))
            spans[key] = range(first, self._position)
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise self._corrupt(f"its alignment is {alignment!r:.20}")
        tensors = self._tensors(tensor_count, alignment)
        return Header(MappingProxyType(metadata), tensors, (self._path,), spans)

    def _check_version(self, version: int) -> None:
        if version not in (2, 3):
            kind = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
            raise ModelFileError(
                f"{self._path} is {kind}, and Tenuto reads little-endian versions 2 and 3. "
                "Get another build of the model."
            )

    def _tensors(self, count: int, alignment: int) -> tuple[TensorInfo, ...]:
        tensors: dict[str, TensorInfo] = {}
        end = 0
        for _ in range(count):
            tensor = self._tensor()
            if tensor.name in tensors or tensor.offset_bytes != _round_up(end, alignment):
                raise self._corrupt(f"tensor {tensor.name!r:.80} is repeated or misplaced")
            tensors[tensor.name] = tensor
            end = tensor.offset_bytes + tensor.size_bytes
        start = _round_up(self._position, alignment)
        needed = start + end
        if tensors and needed > self._size_bytes:
            raise ModelFileError(
                f"{self._path} is cut off: {format_bytes(needed - self._size_bytes)} of its "
                f"{format_bytes(needed)} are missing. {_AGAIN}"
            )
        return tuple(replace(t, offset_bytes=start + t.offset_bytes) for t in tensors.values())

    def _tensor(self) -> TensorInfo:
        name, dimensions = self._string(), self._number("I")
        if dimensions > _MAX_DIMENSIONS:
            raise self._corrupt(f"tensor {name!r:.80} has {dimensions} dimensions")
        shape, type_id = self._numbers("Q", dimensions) or (1,), self._number("I")
        if type_id not in TENSOR_TYPES:
            raise ModelFileError(
                f"{self._path} has weights of type {type_id}, which this version of Tenuto does "
                "not read. Get another quantization of the model, such as Q4_0 or Q4_K_M."
            )
        _, block_weights, block_bytes = TENSOR_TYPES[type_id]
        size_bytes = math.prod(shape) // block_weights * block_bytes
        if shape[0] % block_weights or max(size_bytes, *shape) >= 2**63:
            raise self._corrupt(f"tensor {name!r:.80} has an impossible shape")
        return TensorInfo(name, shape, type_id, size_bytes, self._number("Q"))

    def _value(self, type_id: int) -> Any:
        if type_id == STRING:
            return self._string()
        if type_id != ARRAY:
            return self._number(self._format(type_id))
        item_type, length = self._number("I"), self._number("Q")
        if item_type == STRING:
            self._skip_strings(length)
        elif length <= _MAX_KEPT_ARRAY:
            return self._numbers(self._format(item_type), length)
        else:
            self._advance(length * struct.calcsize(self._format(item_type)))
        return length

    def _format(self, type_id: int) -> str:
        if type_id not in _SCALAR_FORMATS:
            raise self._corrupt(f"a value has the unknown type {type_id}")
        return _SCALAR_FORMATS[type_id]

    def _skip_strings(self, count: int) -> None:
        self._require(count * 8)
        if count > _MAX_STRINGS:
            raise self._corrupt(f"it has a list of {count} strings")
        while count:
            self._require(8)
            start = self._position
            chunk = self._read(start, min(_CHUNK_BYTES, self._size_bytes - start))
            skipped_bytes, count = _native.skip_strings(chunk, count)
            self._advance(skipped_bytes)

    def _string(self) -> str:
        length = self._number("Q")
        start = self._advance(length)
        if length > _MAX_STRING_BYTES:
            raise self._corrupt(f"it has a string of {format_bytes(length)}")
        return self._read(start, length).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        size_bytes = struct.calcsize(layout)
        return struct.unpack(layout, self._read(self._advance(size_bytes), size_bytes))

    def _read(self, start: int, size_bytes: int) -> bytes:
        self._file.seek(start)
        if len(data := self._file.read(size_bytes)) < size_bytes:
            raise ModelFileError(f"{self._path} was cut short while it was read. Try again.")
        return data

    def _advance(self, size_bytes: int) -> int:
        """Moves past `size_bytes`, and returns where they start."""
        self._require(size_bytes)
        self._position += size_bytes
        return self._position - size_bytes

    def _require(self, size_bytes: int) -> None:
        if self._position + size_bytes > self._size_bytes:
            raise ModelFileError(
                f"{self._path} is cut off or corrupt: its header runs past the end. {_AGAIN}"
            )

    def _corrupt(self, detail: str) -> ModelFileError:
        return ModelFileError(f"{self._path} is corrupt: {detail}. {_AGAIN}")


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
