"""What a first run finds out about a model's file."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from tenuto import __version__
from tenuto.backend import child, library
from tenuto.backend.child import run_trial
from tenuto.backend.llama import LlamaModel
from tenuto.backend.weights import Weights
from tenuto.core.errors import ModelFileError, UnsupportedModelError
from tenuto.core.events import Notice, Progress, Report
from tenuto.core.memo import remembered
from tenuto.core.model import Capacity, Logits, Span
from tenuto.core.options import CacheType
from tenuto.formats.header import Header, read_header
from tenuto.memory.placement import Layout, Placement
from tenuto.memory.state_size import StateSize, estimate_state

_TOKENS = 10
_POOLINGS = range(1, 5)  # 0 is none, and some files write "unspecified" as 2**32 - 1


@dataclass(frozen=True, slots=True)
class ProbeResult:
    exact: bool  # its logits are bit-identical however they are batched
    batches: bool  # several conversations can share a step
    state: StateSize


def probe(
    header: Header, placement: Placement, threads: int, cache_type: CacheType, report: Report
) -> ProbeResult:
    """Raises if the model cannot be run this way. A good verdict is remembered."""
    request = {"placement": asdict(placement), "threads": threads, "cache_type": cache_type}
    how = [asdict(placement) | {"layout": _kind_of(placement)}, cache_type]
    files = [path.stat() for path in header.paths] + library.code_files()
    names = [field.name for field in (*fields(ProbeResult), *fields(StateSize))]
    trial = partial(run_trial, "tenuto.backend.probe", header, request, report)
    found = remembered([names, __version__, how], files, trial)
    return ProbeResult(**found | {"state": StateSize(**found["state"])})


def _kind_of(placement: Placement) -> object:
    """The code that a layout runs. Its numbers change with the free memory, and decide nothing."""
    if not (layout := placement.layout):
        return None
    whole = layout.layers.count(None)
    return [list(placement.layer_counts), whole > 0, layout.cpu_experts > whole]


def made_up_tokens(count: int, vocabulary_size: int, variant: int = 0) -> list[int]:
    """From all over the vocabulary. Variants differ from the first token on."""
    return [(variant * 101 + i * 7919 + 300) % vocabulary_size for i in range(count)]


def try_model(weights: Weights, threads: int, cache_type: CacheType) -> Iterator[ProbeResult]:
    """Computes a few tokens at once, again in pieces, again beside a neighbour, and again with a
    wrong guess. Some graphs end the process at the last two, so there is a verdict before each."""
    _check_writes_text(weights)
    tokens = made_up_tokens(_TOKENS, weights.vocabulary.size)
    capacity = Capacity(256, 256, 4, replays=weights.is_recurrent and not weights.window)
    with closing(LlamaModel(weights, capacity, threads, cache_type)) as model:
        whole = model.forward([Span(0, 0, tokens, 1)])[0].copy()
        _check_sound(weights, whole)

        def is_exact(logits: Logits) -> bool:
            ours = None if weights.on_devices else weights.accelerator
            return ours is not None and not ours.declined and np.array_equal(logits, whole)

        model.forward([Span(1, 0, tokens[:1], 1)])
        one_token_bytes, one_token_window = len(model.export(1)), len(model.checkpoint(1))
        model.forward([Span(1, 1, tokens[1:-1])])
        exact = is_exact(model.forward([Span(1, _TOKENS - 1, tokens[-1:], 1)])[0])
        cell_bytes = (len(model.export(1)) - one_token_bytes) // (_TOKENS - 1)
        estimated = estimate_state(weights.header, cache_type)
        share = estimated.windowed_share if weights.window else 0
        if model.windows:  # a checkpoint is then just those layers' cells
            share = (len(model.checkpoint(1)) - one_token_window) // (_TOKENS - 1) / cell_bytes
        state = replace(
            estimated,
            cell_bytes=cell_bytes,
            slot_bytes=one_token_bytes - cell_bytes if weights.is_recurrent else 0,
            window=weights.window,
            windowed_share=share,
            trims=bool(model.windows and weights.window),
            replays=False,
        )
        alone = ProbeResult(exact, batches=False, state=state)
        yield alone

        together = model.forward([Span(2, 0, tokens, 1), Span(3, 0, tokens[-3:], 1)])[0]
        yield (found := replace(alone, exact=exact and is_exact(together), batches=True))

        if found.exact and capacity.replays and _replays(model, tokens):
            yield replace(found, state=replace(state, replays=True))


def _replays(model: LlamaModel, tokens: list[int]) -> bool:
    """Whether a wrong guess can be taken back, so that the state is as if it had not been made."""
    model.rewind(0, 0)
    model.forward([Span(0, 0, tokens[:5])])
    fallback = model.fallback(0, 5)
    model.forward([Span(0, 5, tokens[5:] + tokens[:2], 1)])
    try:
        kept = model.rewind(0, len(tokens), fallback)
    except RuntimeError:
        return False
    # Its start names the slot.
    return kept == len(tokens) and model.checkpoint(0)[8:] == model.checkpoint(1)[8:]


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
