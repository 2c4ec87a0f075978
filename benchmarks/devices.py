"""One model's speed in each placement: python benchmarks/devices.py MODEL.gguf

It needs a GPU that holds the model, and for a mixture of experts RAM for five copies. Each
placement has a process of its own, and they take turns. Times are those inside llama_decode.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from tenuto.backend import kernels
from tenuto.backend.devices import devices
from tenuto.core.options import LoadOptions
from tenuto.diagnose.bench.process import Process
from tenuto.diagnose.bench.runners import SHORT_PROMPT, DecodeRunner
from tenuto.formats.header import read_header
from tenuto.hardware.cpu import default_threads, processor_name
from tenuto.memory.placement import Placement, place


def placements(header, gpus):
    """Each with whether long steps copy the CPU's weights to the GPU."""
    ours = kernels.instruction_set()
    whole = place(header, gpus, LoadOptions(gpu_layers=999, cpu_moe=False), 0, 0)
    shared = place(header, gpus, LoadOptions(gpu_layers=999, cpu_moe=True), 0, 0)
    found = {
        "CPU only": (Placement(ours), False),
        "CPU only, stock": (Placement(), False),
        "All on the GPU": (Placement(ours, layout=whole), False),
    }
    if shared.cpu_experts:
        found |= {
            "Experts on the CPU": (Placement(ours, layout=shared), False),
            "  stock, repacked": (Placement(layout=shared), False),
            "  stock, copied to the GPU": (Placement(mapped=True, layout=shared), True),
        }
    return found


def measure(contenders, works, rounds):
    """Tokens a second, by contender and work."""
    speeds = {name: {work: [] for work in works} for name in contenders}
    for work, call in works.items():
        for number in range(-1, rounds):  # the first round touches the memory
            for name in list(contenders)[:: -1 if number % 2 else 1]:
                sample = contenders[name](*call)
                speeds[name][work] += [sample.tokens / sample.seconds] * (number >= 0)
    return speeds


def main(path, threads, prompt, rounds):
    if not (gpus := devices()):
        raise SystemExit("llama.cpp finds no GPU. Build it for one: make install GPU=cuda")
    options = LoadOptions(context=max(prompt, 256), threads=threads)
    works = {
        "Generation": ("generate", SHORT_PROMPT, 32),
        "Steps of 8": ("steps", SHORT_PROMPT, 8, 6),
        "Prompt of 64": ("prompt", 64),
        f"Prompt of {prompt}": ("prompt", prompt),
    }
    contenders = {
        name: Process(partial(DecodeRunner, path, options, placement, True, op_offload))
        for name, (placement, op_offload) in placements(read_header(path), gpus).items()
    }
    with ExitStack() as stack:
        with ThreadPoolExecutor() as loaders:
            list(loaders.map(stack.enter_context, contenders.values()))
        speeds = measure(contenders, works, rounds)

    print(f"{path.name}, {gpus[0].description}, {threads} threads of {processor_name()}")
    print(f"{'Tokens a second: median (range)':32}" + "".join(f"{work:>26}" for work in works))
    for name, by_work in speeds.items():
        cells = (f"{median(s):.1f} ({min(s):.0f} to {max(s):.0f})" for s in by_work.values())
        print(f"{name:32}" + "".join(f"{cell:>26}" for cell in cells))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    main(**vars(parser.parse_args()))
