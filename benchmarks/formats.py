"""Each weight format's products, beside stock's with its repacking: python benchmarks/formats.py

Only computing the graph is timed, which includes quantizing the inputs. The sides alternate, and a
ratio is the median of the rounds' ratios. Each goes round more weights than the caches hold.
"""

import argparse
import ctypes
import itertools
import math
from contextlib import contextmanager, nullcontext
from ctypes import c_bool, c_void_p
from dataclasses import dataclass
from time import perf_counter

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Kind

from tenuto import _native
from tenuto.backend import kernels, library
from tenuto.backend.graph import Graph
from tenuto.backend.quantize import quantize
from tenuto.diagnose.bench.suite import summarize
from tenuto.hardware.cpu import default_threads, processor_name

FORMATS = (
    *("Q4_K", "Q5_K", "Q6_K", "Q3_K", "Q2_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"),
    *("IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4", "TQ2_0", "Q1_0", "F16", "BF16", "F32"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
)
_DISTINCT_ROWS = 61  # quantizing is slow, so a matrix repeats these
_RUN_PRODUCTS = 8e8  # multiply-adds in one timed graph, with reading counted as 4 more tokens
_MOST_MATRICES = 1024  # in one timed graph


@dataclass(frozen=True)
class Layer:
    """A dense one has a single expert."""

    rows: int
    depth: int
    experts: int = 1
    used: int = 1

    @property
    def shape(self):
        return (self.experts, self.rows, self.depth)

    def product(self, graph, weights, inputs, choices):
        columns = graph.tensor(Kind.F32, (len(inputs), self.depth), inputs.tobytes())
        if self.experts == 1:
            return graph.op("mul_mat", weights, columns)
        columns = graph.op("reshape_3d", columns, self.depth, 1, len(inputs))
        ids = graph.tensor(Kind.I32, choices.shape, choices.astype(np.int32).tobytes())
        return graph.op("mul_mat_id", weights, columns, ids)

    def batch(self, tokens):
        """Inputs, and each token's experts. The first token's are the first ones, so that adding
        `used` to all of them moves on to weights that have not been read."""
        random = np.random.default_rng(tokens)
        choices = random.random((tokens, self.experts)).argsort()[:, : self.used]
        choices[0] = range(self.used)
        return random.standard_normal((tokens, self.depth), np.float32), choices


class Side:
    """Ours or stock's, with its own copies of one matrix."""

    def __init__(self, layer, matrices, backend, scope):
        self._layer, self._backend, self._scope = layer, backend, scope
        self._matrices = ((lap, matrix) for lap in itertools.count() for matrix in matrices)

    def run(self, inputs, choices, count):
        """The seconds for one of `count` products, and the values of the last."""
        layer, output_bytes = self._layer, 4 * choices.size * self._layer.rows
        with self._scope, Graph(2**20 + count * (output_bytes + 2**12)) as graph:
            nodes = graph.op("new_graph_custom", 8 * _MOST_MATRICES, 0)
            for lap, matrix in itertools.islice(self._matrices, count):
                moved = (choices + lap * layer.used) % layer.experts
                product = layer.product(graph, matrix, inputs, moved)
                output = graph.call("get_data", product)
                ctypes.memset(output, 0, output_bytes)  # or page faults would be timed
                graph.call("build_forward_expand", nodes, product)
            started = perf_counter()
            graph.call("backend_graph_compute", self._backend, nodes)
            seconds = perf_counter() - started
            return seconds / count, np.frombuffer(ctypes.string_at(output, output_bytes), "f4")


def stock_buffer_type(kind, layer):
    """As llama.cpp chooses: the first of the CPU's extra ones that supports the product, or 0."""
    device = Graph.call("backend_dev_by_type", 0)
    registry = Graph.call("backend_dev_backend_reg", device)
    getter = Graph.call(
        "backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts"
    )
    extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(getter)(device)
    supports = library.function("ggml_backend_dev_supports_op", c_bool, c_void_p, c_void_p)
    for buffer_type in itertools.takewhile(bool, extras):
        with Graph(2**20 + 4 * 512 * layer.used * layer.rows) as graph:
            weights = graph.tensor(kind, layer.shape, b"", buffer_type)
            if supports(device, layer.product(graph, weights, *layer.batch(512))):
                return buffer_type
    return 0


def random_matrix(kind, layer):
    random = np.random.default_rng(0)
    rows = quantize(random.standard_normal((_DISTINCT_ROWS, layer.depth), np.float32) / 32, kind)
    rows = np.frombuffer(rows, np.uint8).reshape(_DISTINCT_ROWS, -1)
    return rows[random.integers(_DISTINCT_ROWS, size=layer.experts * layer.rows)].tobytes()


@contextmanager
def side(kind, layer, data, buffer_type, scope, arguments):
    with scope:
        backend = Graph.call("backend_init_by_type", 0, 0)
    Graph.call("backend_cpu_set_n_threads", backend, arguments.threads)
    copies = math.ceil(arguments.megabytes * 1e6 / len(data))
    with Graph(2**12) as graph:
        with scope:
            matrices = [graph.tensor(kind, layer.shape, data, buffer_type) for _ in range(copies)]
        yield Side(layer, matrices, backend, scope)
    Graph.call("backend_free", backend)


def compare(sides, layer, tokens, rounds):
    """In matrices a second. A first, short run makes room for the work, and checks the values."""
    batch = layer.batch(tokens)
    ours, stock = (side.run(*batch, 1)[1] for side in sides)
    if not np.linalg.norm(ours - stock) < 0.05 * np.linalg.norm(stock):
        raise SystemExit(f"\nFor {tokens} tokens, Tenuto's product is not stock's.")
    count = math.ceil(_RUN_PRODUCTS / (layer.used * layer.rows * layer.depth * (tokens + 4)))
    runs = {side: [] for side in sides}
    for number in range(rounds):
        for side in sides[:: -1 if number % 2 else 1]:
            runs[side].append(1 / side.run(*batch, min(count, _MOST_MATRICES))[0])
    return summarize("", "", list(runs.values()), float, max)


def sweep(kind, layer, arguments):
    """Prints a line, and returns its ratios."""
    accelerator = _native.Accelerator(arguments.isa, arguments.unpacked)
    packs = kind in accelerator.tuned_types and not arguments.unpacked
    ours = _native.packed_buffer_type() if packs else 0
    theirs = 0 if arguments.unpacked else stock_buffer_type(kind, layer)
    data, ratios = random_matrix(kind, layer), []
    print(f"{kind.name:7}{'T' if ours else '-'}{'S' if theirs else '-'}", end="", flush=True)
    with (
        side(kind, layer, data, ours, accelerator, arguments) as tenuto,
        side(kind, layer, data, theirs, nullcontext(), arguments) as stock,
    ):
        for tokens in arguments.batches:
            row = compare([tenuto, stock], layer, tokens, arguments.rounds)
            weights = tokens * layer.rows * layer.depth
            amount = layer.used * (len(data) / layer.experts if tokens == 1 else weights)
            print(f"{row.ratio:8.2f}x{row.tenuto * amount / 1e9:6.1f}", end="", flush=True)
            ratios.append((row.ratio, f"{kind.name} at {tokens}"))
    print()
    return ratios


def main(arguments):
    if problem := kernels.attach():
        raise SystemExit(f"Tenuto's kernels cannot be used: {problem}.")
    print(f"{arguments.isa}, {arguments.threads} threads of {processor_name()}")
    print("Speed over stock's, and Tenuto's GB/s for 1 token or G multiply-adds a second for more.")
    print("T: Tenuto packs the weights. S: stock repacks them.")
    for name in arguments.layers:
        layer = Layer(*getattr(arguments, name))
        print(f"\n{name:9}" + "".join(f"{tokens:15}" for tokens in arguments.batches))
        ratios = [
            r for format_ in arguments.formats for r in sweep(Kind[format_], layer, arguments)
        ]
        slower = [f"{case} ({ratio:.2f}x)" for ratio, case in ratios if ratio < 1]
        print(f"Slower than stock: {', '.join(slower) or 'none'}")


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add, layers = parser.add_argument, ["dense", "experts"]
    add("--formats", nargs="+", type=str.upper, choices=FORMATS, default=FORMATS)
    add("--batches", nargs="+", type=int, default=[1, 2, 4, 8, 32, 128, 512])
    add("--layers", nargs="+", choices=layers, default=layers)
    add("--dense", nargs=2, type=int, default=(2048, 2048), metavar=("ROWS", "DEPTH"))
    shape = ("ROWS", "DEPTH", "EXPERTS", "USED")
    add("--experts", nargs=4, type=int, default=(512, 1024, 32, 8), metavar=shape)
    add("--isa", choices=_native.instruction_sets(), default=kernels.instruction_set())
    add("--unpacked", action="store_true", help="as for mapped weights, on both sides")
    add("--rounds", type=int, default=5)
    add("--megabytes", type=int, default=128, help="of weights on each side")
    add("--threads", type=int, default=default_threads())
    arguments = parser.parse_args()
    counts = (arguments.rounds, arguments.megabytes, arguments.threads, *arguments.batches)
    if min(*counts, *arguments.dense, *arguments.experts) < 1:
        parser.error("every number must be positive")
    if arguments.experts[3] > arguments.experts[2]:
        parser.error("USED must not exceed EXPERTS")
    for name, sizes in itertools.product(arguments.formats, (arguments.dense, arguments.experts)):
        if sizes[1] % (block := GGML_QUANT_SIZES[Kind[name]][0]):
            parser.error(f"{name} needs a DEPTH that is a multiple of {block}")
    return arguments


if __name__ == "__main__":
    main(parse())
