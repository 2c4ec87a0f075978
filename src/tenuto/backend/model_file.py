"""Has libllama load a model's file, or the repaired one that its header describes."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_size_t, c_ssize_t, c_void_p
from typing import Any

import llama_cpp

from tenuto.backend import library
from tenuto.core.errors import ModelFileError, UnsupportedModelError
from tenuto.formats.header import Header
from tenuto.formats.repaired_file import RepairedFile

_BUFFER_BYTES = 2**18  # it stays in the processor's cache between its two copies


def load_model(
    header: Header, params: llama_cpp.llama_model_params, addresses: Mapping[str, int] = {}
) -> Any:
    """A `llama_model`, or None. Of a repaired file, the tensors in `addresses` are borrowed."""
    path = header.paths[0]
    if not header.is_repaired:
        return llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE  # a stream cannot be mapped
    params.lazy_mode = llama_cpp.LLAMA_LAZY_MODE_OFF
    load = library.function("llama_model_load_from_file_ptr", c_void_p, c_void_p, type(params))
    stand_ins = {name: struct.pack("P", address) for name, address in addresses.items()}
    try:
        with (
            path.open("rb") as file,
            _Stream(RepairedFile(header, file, stand_ins)).open() as stream,
        ):
            pointer = load(stream, params)
    except (struct.error, ValueError, IndexError) as error:
        raise ModelFileError(f"{path} has an impossible setting. Get the file again.") from error
    except OSError as error:
        raise ModelFileError(f"Cannot read {path}: {error.strerror}. Check its disk.") from error
    return pointer


class _CookieFunctions(ctypes.Structure):
    _fields_ = tuple((name, c_void_p) for name in ("read", "write", "seek", "close"))


class _Stream:
    """A C `FILE` that calls back for its bytes. An exception cannot cross C, so it waits."""

    def __init__(self, file: RepairedFile) -> None:
        self._file, self._position = file, 0
        self._failure: BaseException | None = None

    @contextmanager
    def open(self) -> Iterator[int]:
        if sys.platform == "win32":
            raise UnsupportedModelError(
                "On Windows, Ollama's own builds of this model need WSL. Pull the model from "
                "Hugging Face instead: `tenuto pull ORG/NAME-GGUF`."
            )
        libc, buffer = ctypes.CDLL(None), ctypes.create_string_buffer(_BUFFER_BYTES)
        if sys.platform == "darwin":
            read = CFUNCTYPE(c_int, c_void_p, c_void_p, c_int)(self._read)
            seek = CFUNCTYPE(c_int64, c_void_p, c_int64, c_int)(self._seek)
            libc.funopen.restype = c_void_p
            stream = c_void_p(libc.funopen(None, read, None, seek, None))
        else:
            read = CFUNCTYPE(c_ssize_t, c_void_p, c_void_p, c_size_t)(self._read)
            seek = CFUNCTYPE(c_int, c_void_p, POINTER(c_int64), c_int)(self._seek_in_place)
            functions = (ctypes.cast(read, c_void_p), None, ctypes.cast(seek, c_void_p), None)
            libc.fopencookie.restype = c_void_p
            stream = c_void_p(libc.fopencookie(None, c_char_p(b"r"), _CookieFunctions(*functions)))
        if not stream.value:
            raise MemoryError
        libc.setvbuf(stream, buffer, 0, c_size_t(len(buffer)))
        try:
            yield stream.value
        finally:
            libc.fclose(stream)
        if self._failure:
            raise self._failure

    def _read(self, _: object, address: int, size_bytes: int) -> int:
        try:
            buffer = memoryview((ctypes.c_char * size_bytes).from_address(address)).cast("B")
            count = self._file.read_into(buffer, self._position)
        except BaseException as failure:
            self._failure = failure
            return -1
        self._position += count
        return count

    def _seek(self, _: object, offset: int, whence: int) -> int:
        self._position = offset + (0, self._position, self._file.size_bytes)[whence]
        return self._position

    def _seek_in_place(self, _: object, offset: "ctypes._Pointer[c_int64]", whence: int) -> int:
        offset[0] = self._seek(None, offset[0], whence)
        return 0
