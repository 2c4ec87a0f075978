"""Machines that are not this one: as /proc and /sys show them, and as files describe them."""

import os
import runpy
from functools import cache
from pathlib import Path

from tenuto.hardware.machine_file import read_machine

REPOSITORY = Path(__file__).parents[2]
GB = 10**9


def example(name):
    return REPOSITORY / "examples/machines" / f"{name}.toml"


def laptop():
    return read_machine(example("laptop-16gb"))


def workstation():
    return read_machine(example("two-xeons-gpu"))


@cache
def _shapes():
    return runpy.run_path(str(REPOSITORY / "benchmarks/shapes.py"))


def write_shape(name, path, layers=None):
    """The header of a large model, before a hole."""
    return _shapes()["write_shape"](name, path, layers, sparse=True)


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def allow_cpus(monkeypatch, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus), raising=False)


def two_sockets(free_gb=(100, 60), cached_gb=(20, 0)):
    """Two nodes of 128 GiB and 4 cores with 2 threads each, and a third that is only memory."""
    files = {"proc/self/status": "Name:\tpython\nMems_allowed:\t7\nMems_allowed_list:\t0-2"}
    for cpu in range(16):
        folder = f"sys/devices/system/cpu/cpu{cpu}"
        files[f"{folder}/topology/thread_siblings_list"] = f"{cpu % 8},{cpu % 8 + 8}"
        files[f"{folder}/cache/index3/shared_cpu_list"] = ("0-3,8-11", "4-7,12-15")[cpu % 8 // 4]
        files[f"{folder}/cache/index3/size"] = "35840K"
    for node, cpus in enumerate(["0-3,8-11", "4-7,12-15", ""]):
        free, cached = (*free_gb, 500)[node], (*cached_gb, 0)[node]
        files[f"sys/devices/system/node/node{node}/cpulist"] = cpus
        files[f"sys/devices/system/node/node{node}/meminfo"] = (
            f"Node {node} MemTotal:       134217728 kB\n"
            f"Node {node} MemFree:        {free * GB // 1024} kB\n"
            f"Node {node} Active(anon):     8000000 kB\n"
            f"Node {node} Inactive(file): {cached * GB // 1024} kB\n"
            f"Node {node} HugePages_Total:     0"
        )
    return files
