"""Tells libllama which tensors go elsewhere than the rest of their layer."""

import ctypes
import re
from collections import defaultdict
from collections.abc import Iterable


class Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def overrides(*rules: tuple[list[str], int]) -> "ctypes.Array[Override]":
    """Each rule is some tensors' names and their buffer type. The first to name one decides."""
    entries = [Override(pattern(names).encode(), kind) for names, kind in rules if names]
    return (Override * (len(entries) + 1))(*entries)


def pattern(names: Iterable[str]) -> str:
    """Matches just these. libllama compiles it anew for each tensor, so it is kept short."""
    choices, layers_of = [], defaultdict[str, list[str]](list)
    for name in names:
        if match := re.fullmatch(r"blk\.(\d+)\.(.*)", name):
            layers_of[match[2]].append(match[1])
        else:
            choices.append(re.escape(name))
    kinds_of = defaultdict[str, list[str]](list)
    for kind, layers in layers_of.items():
        kinds_of["|".join(sorted(layers))].append(re.escape(kind))
    choices += [rf"blk\.({layers})\.({'|'.join(kinds)})" for layers, kinds in kinds_of.items()]
    return f"^({'|'.join(choices)})$"
