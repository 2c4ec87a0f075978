import gc
import platform
import subprocess
import sys

import pytest

import tenuto
from support.replies import paused_midway
from tenuto.hardware import heap

# Whether a thread's blocks have mappings of their own, and lie in a heap of their own.
PROGRAM = """
import ctypes, sys, threading
from tenuto.hardware import heap

def flags(size):
    return ctypes.c_size_t.from_address(libc.malloc(size) - 8).value

def allocate():
    libc.free(ctypes.c_void_p(libc.malloc(2**24)))
    print(bool(flags(2**23) & 2), bool(flags(2**12) & 4))  # IS_MMAPPED, NON_MAIN_ARENA

if sys.argv[1] == "ours":
    heap.limit_retention()
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
threading.Thread(target=allocate).start()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(("whose", "flags"), [("ours", "True False"), ("theirs", "False True")])
def test_threads_share_a_heap_that_large_blocks_stay_out_of(whose, flags):
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, whose], text=True)
    assert printed.strip() == flags


def test_an_emptied_cache_and_a_closed_model_give_their_memory_back(tiny, monkeypatch):
    calls = []
    monkeypatch.setattr(heap, "_call", lambda *call: calls.append(call))
    with tenuto.load(tiny()) as model:
        reply = paused_midway(model, max_tokens=400, ignore_eos=True)
        calls.clear()
        reply.pause(release="memory")
        model._host.engine.call(lambda: None).result()
        assert ("malloc_trim", 0) in calls
        calls.clear()
    assert ("malloc_trim", 0) in calls


def test_steps_leave_nothing_for_the_collector(tiny):
    with tenuto.load(tiny()) as model:
        gc.disable()
        try:
            for _ in range(2):  # the first imports what it needs
                gc.collect()
                model.complete("Hi", max_tokens=200, ignore_eos=True, draft="off").result()
            assert gc.collect() < 200
        finally:
            gc.enable()
