"""What the hardware allows: python benchmarks/limits.py [THREADS]

A step can be no quicker than reading what it needs once, nor than its multiply-adds at the
processor's best rate for 8 bits. Everything else that it does is taken to be free.
"""

import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tenuto.core.options import LoadOptions
from tenuto.formats.header import TENSOR_TYPES
from tenuto.hardware.cpu import default_threads
from tenuto.memory.placement import place
from tenuto.memory.speed import StepWork
from tenuto.memory.state_size import estimate_state, layer_count


class Amount(NamedTuple):
    """Of one step, or of one second."""

    read_bytes: float
    products: float

    def __str__(self):
        return f"{self.read_bytes / 1e9:.1f} GB and {self.products / 1e9:.0f} G multiply-adds"


@contextmanager
def gauge(threads):
    """Yields a function that measures the `Amount` of a second, in about a second."""
    with TemporaryDirectory() as folder:
        program, source = Path(folder, "limits"), Path(__file__).with_suffix(".cpp")
        flags = ["-std=c++17", "-O2", "-march=native", "-pthread"]
        subprocess.run(["c++", *flags, source, "-o", program], check=True)
        yield lambda: Amount(*map(float, subprocess.check_output([program, str(threads)]).split()))


def demand(header, tokens, outputs, depth):
    """Of a step whose tokens follow `depth` others on average, and of which `outputs` get logits.
    Only those pass the last feed-forward network. Experts count as chosen evenly at random."""
    state = estimate_state(header, "f16")
    split = place(header, [], LoadOptions(), 0, 0)
    last = f"blk.{layer_count(header) - 1}.ffn_"
    cells = state.seen_cells(depth)
    read_bytes, products = cells * state.cell_bytes, tokens * cells * state.cell_products
    for is_last in (False, True):
        tensors = tuple(t for t in header.tensors if t.name.startswith(last) == is_last)
        for kind, weights in StepWork(
            replace(header, tensors=tensors), state, split
        ).weights.items():
            columns = outputs if is_last or kind.is_output else tokens
            _, block_weights, block_bytes = TENSOR_TYPES[kind.type]
            touched = 1 - (1 - kind.used_share) ** columns
            read_bytes += touched * weights * block_bytes / block_weights
            products += columns * kind.used_share * weights
    return Amount(read_bytes, products)


def least_seconds(step, second):
    """And which of the two limits it is."""
    memory, arithmetic = step.read_bytes / second.read_bytes, step.products / second.products
    return max((memory, "memory"), (arithmetic, "arithmetic"))


if __name__ == "__main__":
    with gauge(int(sys.argv[1]) if sys.argv[1:] else default_threads()) as measure:
        print(f"{measure()} a second")
