"""A model's first run, in the child process that `probe` starts."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from tenuto.backend import child
from tenuto.backend.llama import LlamaModel
from tenuto.backend.probe import Verdict
from tenuto.backend.weights import Placement, Weights
from tenuto.core.errors import ModelFileError, UnsupportedModelError
from tenuto.core.events import Notice, Progress
from tenuto.core.model import Capacity, Logits, Span
from tenuto.core.options import CacheType
from tenuto.formats.header import read_header
from tenuto.memory.placement import Layout

_TOKENS = 10
_POOLINGS = range(1, 5)  # 0 is none, and some files write "unspecified" as 2**32 - 1


def made_up_tokens(count: int, vocabulary_size: int, variant: int = 0) -> list[int]:
    """From all over the vocabulary. Variants differ from the first token on."""
    return [(variant * 101 + i * 7919 + 300) % vocabulary_size for i in range(count)]


def try_model(weights: Weights, threads: int, cache_type: CacheType) -> Iterator[Verdict]:
    """Computes a few tokens at once, again in pieces, and again beside a neighbour. Some graphs
    end the process at that last step, and so there is a verdict before it, too."""
    _check_writes_text(weights)
    tokens = made_up_tokens(_TOKENS, weights.vocabulary.size)
    with closing(LlamaModel(weights, Capacity(256, 256, 4), threads, cache_type)) as model:
        whole = model.forward([Span(0, 0, tokens, 1)])[0].copy()
        _check_sound(weights, whole)

        def is_exact(logits: Logits) -> bool:
            ours = None if weights.on_devices else weights.accelerator
            return ours is not None and not ours.declined and np.array_equal(logits, whole)

        model.forward([Span(1, 0, tokens[:1], 1)])
        one_token_bytes = len(model.export(1))
        model.forward([Span(1, 1, tokens[1:-1])])
        exact = is_exact(model.forward([Span(1, _TOKENS - 1, tokens[-1:], 1)])[0])
        cell_bytes = (len(model.export(1)) - one_token_bytes) // (_TOKENS - 1)
        alone = Verdict(
            exact=exact,
            batches=False,
            cell_bytes=cell_bytes,
            slot_bytes=one_token_bytes - cell_bytes if weights.is_recurrent else 0,
            window=weights.window,
            rewinds=weights.remembered_tokens is None,
        )
        yield alone

        together = model.forward([Span(2, 0, tokens, 1), Span(3, 0, tokens[-3:], 1)])[0]
        yield replace(alone, exact=exact and is_exact(together), batches=True)


def _check_sound(weights: Weights, logits: Logits) -> None:
    if weights.accelerator and (tensor := weights.accelerator.misread):
        raise UnsupportedModelError(f"This architecture cannot use a packed {tensor}.")
    if np.isnan(logits).any():
        raise ModelFileError(
            f"{weights.header.paths[0]} is damaged: it computes NaN. Get the file again."
        )


def _check_writes_text(weights: Weights) -> None:
    header = weights.header
    embeds = header.get("pooling_type") in _POOLINGS or not header.get("attention.causal", True)
    if embeds or llama_cpp.llama_model_has_encoder(weights.pointer):
        raise UnsupportedModelError(
            f"{header.paths[0]} is an embedding, encoder or diffusion model "
            f"({header.architecture}), which Tenuto cannot generate text with. "
            "Choose a chat or completion model."
        )


def _report(event: Progress | Notice) -> None:
    if isinstance(event, Progress):
        child.advance(event.done_bytes)


def _trial(
    path: str, placement: dict[str, Any], threads: int, cache_type: CacheType
) -> Iterator[object]:
    if layout := placement["layout"]:
        placement["layout"] = Layout(**layout)
    weights = Weights(read_header(Path(path)), Placement(**placement), _report)
    return map(asdict, try_model(weights, threads, cache_type))


if __name__ == "__main__":
    child.serve(_trial)
