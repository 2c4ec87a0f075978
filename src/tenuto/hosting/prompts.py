"""Gives a running model its prompt cache, under a key of all that decides a cell's bits."""

import hashlib
import sys

from tenuto.backend.library import PINNED_VERSION
from tenuto.core.options import LoadOptions
from tenuto.engine.prompts import folder
from tenuto.engine.prompts.cache import CopySizes, PromptCache
from tenuto.engine.prompts.copies import Copies
from tenuto.hosting.running import RunningModel
from tenuto.memory.sizes import has_long_rope

ARITHMETIC = 3  # raise it with any change to the kernels that changes a result: a test says when


def arithmetic_of(model: RunningModel) -> str:
    planned = model.planned
    rope = ", long rope" * has_long_rope(model.header, planned.capacity.context)
    build = f"{planned.placement.build}{rope}"
    return f"arithmetic {ARITHMETIC}, llama-cpp-python {PINNED_VERSION}, {build}"


def prompt_cache_for(model: RunningModel, options: LoadOptions) -> PromptCache | None:
    if not (limit_bytes := options.prompt_cache_bytes):
        return None
    planned, files, state = model.planned, model.files, model.planned.state
    is_hashed = bool(model.shared) and files.may_be_overwritten and not planned.placement.mapped
    weights = files.identity(is_hashed=is_hashed), model.header.metadata  # which may be repaired
    form = folder.VERSION, sys.byteorder, options.cache_type, planned.capacity.in_pieces
    key = hashlib.sha256(ascii((weights, arithmetic_of(model), form)).encode()).hexdigest()[:32]
    on_disk = folder.PromptFolder(key, model.name, model.stored.entry.path, limit_bytes)
    window_bytes = int(state.window * state.windowed_share * state.cell_bytes)
    sizes = CopySizes(
        int(state.cell_bytes * (1 - state.windowed_share)), state.slot_bytes + window_bytes
    )
    return PromptCache(Copies(on_disk, planned.capacity.copies_bytes), sizes, model.decoding.pace)
