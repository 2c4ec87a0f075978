import platform
import subprocess
import sys

import pytest

import tenuto
from tenuto.hardware import heap

# Whether a large block still gets a mapping of its own, after one like it was freed.
PROGRAM = """
import ctypes, sys
from tenuto.hardware import heap

if sys.argv[1] == "ours":
    heap.keep_little()
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
libc.free(ctypes.c_void_p(libc.malloc(2**24)))
print(bool(ctypes.c_size_t.from_address(libc.malloc(2**23) - 8).value & 2))  # IS_MMAPPED
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(("whose", "mapped"), [("ours", "True"), ("theirs", "False")])
def test_large_blocks_stay_out_of_the_heap(whose, mapped):
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, whose], text=True)
    assert printed.strip() == mapped


def test_closing_a_model_gives_its_memory_back(tiny, monkeypatch):
    calls = []
    with tenuto.load(tiny()):
        monkeypatch.setattr(heap, "_call", lambda *call: calls.append(call))
    assert ("malloc_trim", 0) in calls
