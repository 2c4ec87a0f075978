"""Memory nodes. A core reads its own node's memory fastest, and a page stays where it first lands.

So threads and pages are placed before the weights are read: all on one node, or spread over all.
"""

import ctypes
import mmap
import os
import platform
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np

from tenuto.core.options import Numa
from tenuto.core.units import format_bytes
from tenuto.hardware.cgroup import ROOT, read_counts, read_text
from tenuto.hardware.cpu import allowed_cpus, count_cores
from tenuto.hardware.memory import MEMORY_SHARE

MISPLACED_SHARE = 0.25  # of the pages, beyond which their place is worth a word or a remedy

_DEFAULT, _PREFERRED, _BIND, _INTERLEAVE = range(4)  # enum mempolicy_mode
_SYSTEM_CALLS = {"x86_64": (238, 239), "aarch64": (237, 236)}  # set_mempolicy, get_mempolicy
_MASK_BITS = 1024
_Mask = ctypes.c_uint64 * (_MASK_BITS // 64)
_RECLAIMABLE = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")
_SAMPLED_PAGES = 256
_ONLY_IF_CACHED = 8  # RWF_NOWAIT


@dataclass(frozen=True, slots=True)
class Node:
    number: int
    cores: int
    available_bytes: int
    cpus: frozenset[int] = frozenset()


@dataclass(frozen=True, slots=True)
class Choice:
    policy: Literal["off", "isolate", "interleave"]
    nodes: tuple[Node, ...]  # where the threads run
    reason: str
    strict: bool = False  # pages may not spill to other nodes: cached files make room instead

    @property
    def cores(self) -> int:
        return sum(node.cores for node in self.nodes)

    @property
    def nodes_with_rows(self) -> tuple[Node, ...]:
        """Those among which our kernels divide the rows of each matrix."""
        return self.nodes if self.policy == "interleave" else ()


def read_nodes(root: Path = ROOT) -> tuple[Node, ...]:
    """The nodes whose memory and cores this process may use. Empty without NUMA."""
    status = read_text(root / "proc/self/status").split()
    listed = dict(pairwise(status)).get("Mems_allowed_list:")
    nodes = []
    for folder in (root / "sys/devices/system/node").glob("node[0-9]*"):
        number, info = int(folder.name[4:]), read_counts(folder / "meminfo")
        cpus = parse_list(read_text(folder / "cpulist")) & allowed_cpus()
        if cpus and info.get("MemTotal") and (not listed or number in parse_list(listed)):
            available_bytes = sum(info.get(name, 0) for name in _RECLAIMABLE)
            nodes.append(Node(number, count_cores(cpus, root), available_bytes, cpus))
    return tuple(sorted(nodes, key=lambda node: node.number))


def parse_list(text: str) -> frozenset[int]:
    """The numbers in `0-3,8`."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return frozenset(n for first, last in spans for n in range(int(first), int(last or first) + 1))


def choices(
    nodes: Sequence[Node], option: Numa, needed_bytes: int, most_bytes: int
) -> list[Choice]:
    """The policies that `option` allows, for a model of `needed_bytes` up to `most_bytes`.

    A process that is bound to a full node is killed, however much the others have free. So it is
    bound only if the node can hold all that it may grow to.
    """
    if len(nodes) < 2 or option == "off":
        return [Choice("off", tuple(nodes), "one node" if len(nodes) < 2 else "as asked")]
    best = max(nodes, key=lambda node: node.available_bytes)
    budget_bytes = MEMORY_SHARE * best.available_bytes
    if option != "interleave" and needed_bytes > budget_bytes:
        reason = (
            f"the model needs {format_bytes(needed_bytes)}, "
            f"and one node can give {format_bytes(budget_bytes)}"
        )
        return [Choice("interleave", tuple(nodes), reason)]
    asked = "as asked" * (option != "auto")
    both = [
        Choice(
            "isolate",
            (best,),
            asked or "the model fits there, and is faster than on all nodes",
            strict=most_bytes <= budget_bytes,
        ),
        Choice("interleave", tuple(nodes), asked or "together they are faster than one node"),
    ]
    return [choice for choice in both if option in ("auto", choice.policy)]


@contextmanager
def applied(choice: Choice) -> Iterator[None]:
    """Binds the calling thread and its new pages. Threads started meanwhile inherit that.

    A container may forbid memory policies. Pages then land on the node of the thread that first
    touches them, which is still right for one node.
    """
    with ExitStack() as undo:
        if sys.platform == "linux" and choice.policy != "off":
            with suppress(OSError):
                undo.callback(os.sched_setaffinity, 0, allowed_cpus())
                os.sched_setaffinity(0, {cpu for node in choice.nodes for cpu in node.cpus})
            former = memory_policy()
            on_one = _BIND if choice.strict else _PREFERRED
            mode = on_one if choice.policy == "isolate" else _INTERLEAVE
            if _set_memory_policy(mode, (node.number for node in choice.nodes)):
                undo.callback(_set_memory_policy, *former)
        yield


def memory_policy() -> tuple[int, frozenset[int]]:
    """The calling thread's mode and nodes. The mode is 0 unless somebody, or numactl, chose one."""
    mode, mask = ctypes.c_int(_DEFAULT), _Mask()
    _system_call(1, ctypes.addressof(mode), ctypes.addressof(mask), _MASK_BITS, 0, 0)
    bits = int.from_bytes(mask, "little")
    return mode.value, frozenset(n for n in range(bits.bit_length()) if bits >> n & 1)


def resident_bytes(process: int | str = "self", root: Path = ROOT, only: str = "") -> Counter[int]:
    """A process's memory on each node, in the mappings whose line of numa_maps has `only`."""
    sizes: Counter[int] = Counter()
    for line in read_text(root / f"proc/{process}/numa_maps").splitlines():
        if only in line and (page := re.search(r" kernelpagesize_kB=(\d+)$", line)):
            for node, pages in re.findall(r" N(\d+)=(\d+)", line):
                sizes[int(node)] += int(pages) * int(page[1]) * 1024
    return sizes


def remote_share(sizes: Mapping[int, int], nodes: Sequence[Node]) -> float:
    """The share of reads that go to another node, if `nodes` read all pages alike."""
    return 1 - sum(pages * threads for pages, threads in _shares(sizes, nodes))


def misplaced_share(sizes: Mapping[int, int], nodes: Sequence[Node]) -> float:
    """The share of pages that must move for each node's part to match its threads."""
    return 1 - sum(min(pages, threads) for pages, threads in _shares(sizes, nodes))


def drop_misplaced_cache(path: Path, choice: Choice) -> None:
    """Drops a file from the page cache if it lies on the wrong nodes, so that it is read again
    under the caller's policy."""
    if sys.platform != "linux" or choice.policy == "off":
        return
    with suppress(OSError), path.open("rb") as file:
        sizes = _sample_cache(file.fileno())
        if sizes and misplaced_share(sizes, choice.nodes) > MISPLACED_SHARE:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _sample_cache(descriptor: int) -> Counter[int]:
    """Where a sample of a file's cached pages lies. Uses libc: conda's `os.preadv` has no flags."""
    if not (read := getattr(ctypes.CDLL(None), "preadv2", None)):
        return Counter()
    byte = ctypes.c_char()
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as pages:
        for offset in range(0, len(pages), len(pages) // _SAMPLED_PAGES + 1):
            if read(descriptor, vector, 1, ctypes.c_long(offset), _ONLY_IF_CACHED) == 1:
                pages[offset]  # only a page that was touched shows in numa_maps
        address = np.frombuffer(pages, np.uint8).ctypes.data
        return resident_bytes(only=f"{address:x} ")


def _shares(sizes: Mapping[int, int], nodes: Sequence[Node]) -> list[tuple[float, float]]:
    total_bytes, cores = sum(sizes.values()), sum(node.cores for node in nodes)
    return [(sizes.get(node.number, 0) / total_bytes, node.cores / cores) for node in nodes]


def _set_memory_policy(mode: int, numbers: Iterable[int]) -> bool:
    bits = sum(1 << number for number in numbers)
    mask = _Mask.from_buffer_copy(bits.to_bytes(_MASK_BITS // 8, "little"))
    return _system_call(0, mode, ctypes.addressof(mask), _MASK_BITS)


def _system_call(which: int, *arguments: int) -> bool:
    """libc has no wrappers for these two, and libnuma is seldom installed."""
    numbers = _SYSTEM_CALLS.get(platform.machine())
    if sys.platform != "linux" or not numbers:
        return False
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (numbers[which], *arguments))) == 0)
