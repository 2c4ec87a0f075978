"""A model's first run, in a process of its own: `python -m tenuto.backend.trial REQUEST`.

It writes lines of JSON: progress, and then a verdict or an error. See probe.py.
"""

import json
import sys
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from tenuto.backend.llama import LlamaModel
from tenuto.backend.probe import Verdict
from tenuto.backend.weights import Placement, Weights
from tenuto.errors import ModelFileError, TenutoError, UnsupportedModelError
from tenuto.events import Notice, Progress
from tenuto.header import read_header
from tenuto.model import Capacity, Span
from tenuto.settings import CacheType

_TOKENS = 10


def try_model(weights: Weights, threads: int, cache_type: CacheType) -> Verdict:
    """Computes a few tokens at once, and again in pieces."""
    _check_writes_text(weights)
    with closing(LlamaModel(weights, Capacity(256, 256, 2), threads, cache_type)) as model:
        tokens = [(i * 7919 + 300) % weights.vocabulary.size for i in range(_TOKENS)]
        whole = model.forward([Span(0, 0, tokens, 1)])[0].copy()
        model.forward([Span(1, 0, tokens[:1], 1)])
        one_token_bytes = len(model.export(1))
        model.forward([Span(1, 1, tokens[1:-1])])
        pieces = model.forward([Span(1, _TOKENS - 1, tokens[-1:], 1)])[0].copy()
        cell_bytes = (len(model.export(1)) - one_token_bytes) // (_TOKENS - 1)

    ours = weights.accelerator
    if ours and ours.misread:
        raise UnsupportedModelError(f"This architecture cannot use a packed {ours.misread}.")
    if np.isnan(whole).any():
        raise ModelFileError(
            f"{weights.header.paths[0]} is damaged: it computes NaN. Get the file again."
        )
    return Verdict(
        exact=ours is not None and not ours.declined and np.array_equal(whole, pieces),
        cell_bytes=cell_bytes,
        slot_bytes=one_token_bytes - cell_bytes if weights.is_recurrent else 0,
        window=weights.window,
        rewinds=weights.remembered_tokens is None,
    )


def _check_writes_text(weights: Weights) -> None:
    header = weights.header
    embeds = header.get("pooling_type", 0) > 0 or not header.get("attention.causal", True)
    if embeds or llama_cpp.llama_model_has_encoder(weights.pointer):
        raise UnsupportedModelError(
            f"{header.paths[0]} is an embedding or encoder model ({header.architecture}), "
            "which Tenuto cannot generate text with. Choose a chat or completion model."
        )


def _say(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def _report(event: Progress | Notice) -> None:
    if isinstance(event, Progress):
        _say(done_bytes=event.done_bytes)


def main(path: str, placement: dict[str, Any], threads: int, cache_type: CacheType) -> None:
    try:
        weights = Weights(read_header(Path(path)), Placement(**placement), _report)
        _say(verdict=asdict(try_model(weights, threads, cache_type)))
    except TenutoError as error:
        _say(error=str(error), unsupported=isinstance(error, UnsupportedModelError))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
