"""Which weights a load repacks for our kernels, and what that adds to their size.

Packing only moves bytes, except in the IQ1, IQ2 and IQ3 types. Their codebook indices are widened
to 3 or 4 bits a weight: at the load if memory allows, and otherwise anew in every step.
"""

import math
import re

from tenuto.formats.header import TENSOR_TYPES, Header, TensorInfo

WIDENED_BYTES = {  # of 256 weights
    "IQ1_S": 102, "IQ1_M": 106, "IQ2_XXS": 102, "IQ2_XS": 106, "IQ2_S": 106, "IQ3_XXS": 134,
    "IQ3_S": 134,
}  # fmt: skip

# Weights that model graphs only multiply by, or look rows up in.
_PACKABLE = re.compile(
    r"(token_embd|output|blk\.\d+\.("
    r"attn_(q|k|v|qkv|output|gate|q_a|q_b|kv_a_mqa)"
    r"|ffn_(gate|up|down|gate_up)(_exps|_shexp)?|ffn_gate_inp"
    r"|ssm_(in|out)|shortconv\.(in|out)_proj"
    r"))\.weight"
)


def is_packable(tensor: TensorInfo, *, widen: bool) -> bool:
    """Rows cannot be looked up in widened weights."""
    if TENSOR_TYPES[tensor.type].name in WIDENED_BYTES and (
        not widen or tensor.name == "token_embd.weight"
    ):
        return False
    return bool(_PACKABLE.fullmatch(tensor.name))


def added_by_widening(header: Header) -> int:
    """In bytes."""
    return sum(
        math.prod(tensor.shape) // 256 * block_bytes - tensor.size_bytes
        for tensor in header.tensors
        if (block_bytes := WIDENED_BYTES.get(TENSOR_TYPES[tensor.type].name))
        and is_packable(tensor, widen=True)
    )
