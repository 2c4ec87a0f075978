"""libllama as a process-wide thing: its symbols and its log."""

import ctypes
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import llama_cpp

# The wheel holds several copies of each library. Only through this handle are symbols sure to come
# from the copy that is in use.
from llama_cpp.llama_cpp import _lib

from tenuto import _native
from tenuto.core import forks

PINNED_VERSION = "0.3.38"
PATH = Path(_lib._name)

log = logging.getLogger("tenuto.llama")

_ERROR = 4  # GGML_LOG_LEVEL_ERROR
_NO_MEMORY = re.compile(  # as ggml, C++, the C library, OpenMP and Python put it
    r"(failed|unable) to allocate|insufficient memory|mem_buffer != NULL|bad_alloc"
    r"|cannot allocate memory|out of memory|thread creation failed|MemoryError",
    re.IGNORECASE,
)
_thread = threading.local()

_libraries: list[ctypes.CDLL] = [_lib]
if sys.platform == "win32":  # where a library answers for its own symbols only
    _libraries += [ctypes.CDLL(str(path)) for path in sorted(PATH.parent.glob("*ggml*.dll"))]


@cache
def function(name: str, result: Any, *arguments: Any) -> Any:
    """A function of libllama or of a library under it. Calls release the GIL."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, _owner(name)))


def address(name: str) -> int:
    """0, if there is no such symbol."""
    return ctypes.cast(getattr(_owner(name), name, 0), ctypes.c_void_p).value or 0


def code_files() -> list[os.stat_result]:
    """Of all the native code that computes. What is remembered of a run holds for just these."""
    libraries = sorted({PATH, *PATH.parent.glob("*ggml*")})
    return [path.stat() for path in (Path(_native.__file__), *libraries)]


def lacks_memory(complaint: str) -> bool:
    return bool(_NO_MEMORY.search(complaint))


@contextmanager
def logged_errors() -> Iterator[list[str]]:
    """Collects the errors that libllama logs on this thread: its only way to say what failed."""
    _thread.errors = errors = list[str]()
    try:
        yield errors
    finally:
        del _thread.errors


def release_threads() -> None:
    """Ends the OpenMP workers of the calling thread; they return with its next step.

    Left alone they spin for a while. Worse, GNU OpenMP counts them against the cores, and makes
    every barrier of any other thread's steps sleep instead of spinning.
    """
    if address("omp_pause_resource_all"):
        function("omp_pause_resource_all", ctypes.c_int, ctypes.c_int)(1)  # omp_pause_soft


def _owner(name: str) -> ctypes.CDLL:
    return next((library for library in _libraries if hasattr(library, name)), _libraries[0])


def _receive(level: int, data: bytes, _: object) -> None:
    text = data.decode(errors="replace").strip()
    if level == _ERROR and hasattr(_thread, "errors"):
        _thread.errors.append(text)
    log.debug("%r", text)


def _before_fork() -> None:
    """The child would wait for ever for this thread's workers, which it does not get, and for
    ggml's one lock, if another thread's step held it."""
    release_threads()
    function("ggml_critical_section_start", None)()


forks.around(_before_fork, lambda: function("ggml_critical_section_end", None)())
RECEIVER = llama_cpp.llama_log_callback(_receive)
llama_cpp.llama_log_set(RECEIVER, ctypes.c_void_p())
llama_cpp.llama_backend_init()
