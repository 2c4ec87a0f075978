"""Threads and memory, from recorded /proc and /sys files."""

import os
from types import SimpleNamespace

import psutil
import pytest

from tenuto.hardware.cpu import default_threads
from tenuto.hardware.memory import available_bytes

GB = 10**9
V1 = "4:memory:/box\n3:cpu,cpuacct:/box\n"


def machine(root, files, cgroup="0::/pod/box\n"):
    """8 cores with 2 threads each."""
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for cpu in range(16):
        siblings = f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        files[siblings] = f"{cpu % 8},{cpu % 8 + 8}"
    for name, text in (files | {"proc/self/cgroup": cgroup}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root


@pytest.mark.parametrize(
    ("allowed", "files", "threads"),
    [
        (range(16), {"pod/box/cpu.max": "max 100000"}, 8),
        ([0, 1, 8, 9], {}, 2),
        ([0, 1, 2], {}, 3),
        (range(16), {"pod/box/cpu.max": "400000 100000"}, 4),
        (range(16), {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, 2),
        (range(16), {"cpu.max": "50000 100000"}, 1),
    ],
)
def test_threads_are_the_least_of_cores_affinity_and_quota(
    tmp_path, monkeypatch, allowed, files, threads
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    assert default_threads(machine(tmp_path, files)) == threads


@pytest.mark.parametrize(("quota", "threads"), [(300000, 3), (-1, 8)])
def test_a_v1_quota(tmp_path, monkeypatch, quota, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    files = {"cpu,cpuacct/cpu.cfs_quota_us": quota, "cpu,cpuacct/cpu.cfs_period_us": 100000}
    assert default_threads(machine(tmp_path, files, V1)) == threads


def test_cached_files_count_as_free(tmp_path, monkeypatch):
    host = SimpleNamespace(total=128 * GB, free=GB, available=100 * GB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    v2 = {
        "memory.max": 32 * GB,
        "memory.current": 21 * GB,
        "memory.stat": f"inactive_file {20 * GB}",
    }
    assert available_bytes(machine(tmp_path / "v2", v2)) == 31 * GB
    assert available_bytes(machine(tmp_path / "max", v2 | {"memory.max": "max"})) == 100 * GB
    v1 = {"memory/box/memory.limit_in_bytes": 8 * GB, "memory/box/memory.usage_in_bytes": 3 * GB}
    assert available_bytes(machine(tmp_path / "v1", v1, V1)) == 5 * GB
