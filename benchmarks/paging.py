"""A model larger than memory: python benchmarks/paging.py FILE [--cap SHARE --cgroup FOLDER]

Each run is a new process with a cold file cache, in the given memory cgroup, which you make and
this limits to a share of the file's size. Both sides decode the same random tokens, so that they
choose the same, widely varied experts. Stock is llama.cpp on a plain mapping, or with
`--repack` as it loads by default. Without a cgroup nothing is limited.
"""

import argparse
import json
import os
import random
import subprocess
import sys
from pathlib import Path
from statistics import median
from time import perf_counter

import psutil


def run(side, given):
    from tenuto.backend.llama import LlamaModel
    from tenuto.backend.weights import Weights
    from tenuto.core.events import ignore
    from tenuto.core.model import Capacity, Span
    from tenuto.core.options import LoadOptions
    from tenuto.formats.header import read_header
    from tenuto.hardware.cpu import default_threads
    from tenuto.hosting.trials import try_out
    from tenuto.memory.placement import Placement

    header, placement = read_header(given.file), Placement(mapped=not given.repack)
    if side == "tenuto":
        placement = try_out(header, LoadOptions(kernels="exact", device="cpu"), ignore)[0].placement
    began, process, tokens = perf_counter(), psutil.Process(), random.Random(0)
    model = LlamaModel(Weights(header, placement), Capacity(1024, 1024), default_threads())
    figures, position = {"load_seconds": perf_counter() - began}, 0

    def steps(count, size):
        nonlocal position
        began, before = perf_counter(), process.io_counters().read_bytes
        for _ in range(count):
            model.forward([Span(0, position, [tokens.randrange(30_000) for _ in range(size)], 1)])
            position += size
        read_bytes = process.io_counters().read_bytes - before
        return count * size / (perf_counter() - began), read_bytes / (count * size) / 1e6

    figures["prompt_per_second"], _ = steps(1, given.prompt)
    steps(given.warm_up, 1)
    figures["tokens_per_second"], figures["mb_read_per_token"] = steps(given.tokens, 1)
    figures["mb_written"] = process.io_counters().write_bytes / 1e6
    print(json.dumps(figures), flush=True)
    os._exit(0)


def in_child(side, given):
    with given.file.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def enter():
        if given.cgroup:
            (given.cgroup / "cgroup.procs").write_text(str(os.getpid()))

    command = [sys.executable, *sys.argv, "--side", side]
    child = subprocess.run(command, preexec_fn=enter, stdout=subprocess.PIPE, check=True)
    print(side, child.stdout.decode().strip(), flush=True)
    return json.loads(child.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--cgroup", type=Path)
    parser.add_argument("--cap", type=float, default=0.5)
    parser.add_argument("--repack", action="store_true")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    for name, default in {"rounds": 3, "prompt": 64, "warm-up": 16, "tokens": 32}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    if given.side:
        run(given.side, given)

    if given.cgroup:
        v1, v2 = given.cgroup / "memory.limit_in_bytes", given.cgroup / "memory.max"
        (v1 if v1.exists() else v2).write_text(str(int(given.cap * given.file.stat().st_size)))
    rounds = [(in_child("tenuto", given), in_child("stock", given)) for _ in range(given.rounds)]
    for name in rounds[0][0]:
        ours, stock = (median(pair[side][name] for pair in rounds) for side in (0, 1))
        ratios = [a[name] / b[name] for a, b in rounds if b[name]]
        spread = f"{median(ratios):6.2f} ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else ""
        print(f"{name:20}{ours:9.2f}{stock:9.2f}{spread}")


if __name__ == "__main__":
    main()
