"""Ties `ARITHMETIC` to the bits that the kernels compute.

A saved KV cache is reused while that number is the same. So if a test here fails, raise it, and
add a line to each table for each instruction set. The failure has the digest, and
`make test-emulated` gives those that this processor lacks. Never edit a line that is there.
"""

import hashlib
import math
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Kind

from kernels.test_attention import Case
from kernels.test_matmul import TUNED, Matrix
from kernels.test_recurrent import Net, convolve
from tenuto.hosting.prompts import ARITHMETIC

PRODUCTS = {
    (2, "avx2"): "a4ad950e46f6f2f5",
    (2, "avxvnni"): "289d2ff1665655d3",
    (2, "avx512"): "a4ad950e46f6f2f5",
    (2, "avx512vnni"): "289d2ff1665655d3",
    (2, "neon"): "289d2ff1665655d3",
    (3, "avx2"): "db09ad2dd9ec8af0",
    (3, "avxvnni"): "6dd54b6d90f17c90",
    (3, "avx512"): "58dfa9bfafa7e040",
    (3, "avx512vnni"): "6dd54b6d90f17c90",
    (3, "neon"): "6dd54b6d90f17c90",
    (3, "i8mm"): "6dd54b6d90f17c90",
}
ATTENTION = {
    (2, "portable"): "62f267e1ccc50a8f",
    (2, "avx2"): "9849417f8d626b8b",
    (2, "avxvnni"): "9849417f8d626b8b",
    (2, "avx512"): "d4ade2e78045de66",
    (2, "avx512vnni"): "d4ade2e78045de66",
    (2, "neon"): "a63d2adce119ae6a",
    (3, "portable"): "62f267e1ccc50a8f",
    (3, "avx2"): "9849417f8d626b8b",
    (3, "avxvnni"): "9849417f8d626b8b",
    (3, "avx512"): "d4ade2e78045de66",
    (3, "avx512vnni"): "d4ade2e78045de66",
    (3, "neon"): "a63d2adce119ae6a",
    (3, "i8mm"): "a63d2adce119ae6a",
}
RECURRENT = {
    (3, "portable"): "5f2e557ec7257e92",
    (3, "avx2"): "80c592e565439664",
    (3, "avxvnni"): "80c592e565439664",
    (3, "avx512"): "868c03c9ece6750a",
    (3, "avx512vnni"): "868c03c9ece6750a",
    (3, "neon"): "699759e4388d2bfa",
    (3, "i8mm"): "699759e4388d2bfa",
}


def noise(*shape):
    """Bytes that no version of NumPy or of ggml has a part in."""
    data = hashlib.shake_128(repr(shape).encode()).digest(math.prod(shape))
    return np.frombuffer(data, np.uint8).reshape(shape).copy()


def numbers(*shape):
    """From -4 to 4, with all of a float's digits in use."""
    return np.float32(noise(*shape, 4).view("<i4")[..., 0] / 2**29)


def matrix_of(accelerator, name, rows=37, depth=768):
    """Any codes, and scales that are finite."""
    matrix = Matrix(accelerator, name, np.zeros((rows, depth)))
    block_weights, block_bytes = GGML_QUANT_SIZES[matrix.kind]
    blocks = noise(rows * depth // block_weights, block_bytes)
    if name == "MXFP4":
        blocks[:, 0] = 120 + blocks[:, 0] % 8
    elif name == "NVFP4":
        blocks[:, :4] %= 0x7F
    else:
        blocks[:, 1::2] &= 0xBF  # the highest bit of any exponent
    matrix.data = blocks.tobytes()
    return matrix


def case_of(tokens, cells, width):
    visible = np.arange(cells) <= np.arange(cells - tokens, cells)[:, None]
    keys, values = numbers(2, 2, cells, width)
    mask = np.where(visible, -(np.arange(cells) % 3), -np.inf)[None]
    return Case(numbers(1, 6, tokens, width), keys, values, mask, np.arange(cells)[None])


def digest(results):
    assert all(np.isfinite(result).all() and result.any() for result in results)
    return hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest()[:16]


def check(known, accelerator, results):
    key = ARITHMETIC, accelerator.instruction_set.removeprefix("simde_")
    assert {key: digest(results)} == {key: known.get(key)}, __doc__


def test_products(accelerator):
    if not accelerator.tuned_types:
        pytest.skip("its products are ggml's")
    matrices = [matrix_of(accelerator, name) for name in TUNED]
    results = [matrix.times(numbers(columns, 768)) for matrix in matrices for columns in (1, 19)]
    check(PRODUCTS, accelerator, results)


def test_attention(accelerator):
    plain = case_of(5, 40, 64)
    cases = [
        plain,
        case_of(1, 600, 128),
        case_of(20, 50, 80),
        replace(plain, kind=Kind.Q8_0),
        replace(plain, values=plain.values * 1000),
        replace(plain, soft_cap=3.0),
        replace(plain, max_bias=8.0),
        replace(plain, sinks=numbers(6)),
    ]
    check(ATTENTION, accelerator, [case.compute() for case in cases])


def test_recurrent_layers(accelerator):
    queries, keys = numbers(2, 2, 5, 2, 32) / 16
    values, betas, states = numbers(2, 5, 4, 32), numbers(2, 5, 4, 1) / 4, numbers(2, 4, 32, 32)
    decays = -np.float32(noise(2, 5, 4, 1) % 4)  # every libm has the same e^x for these
    net = Net(queries, keys, values, decays, betas, states)
    convolved = convolve(numbers(2, 32, 12), numbers(32, 4), 2)
    check(RECURRENT, accelerator, [*net.compute(), convolved])
