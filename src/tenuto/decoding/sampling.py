"""From logits to a token, as a pure function of the logits and the Sequence.

There is no generator state: the randomness is a function of (seed, position, token id).
"""

import math
from collections.abc import Callable, Collection

import numpy as np
from numpy.typing import NDArray

from tenuto import _native
from tenuto.core.errors import EngineError
from tenuto.core.events import Logprob
from tenuto.core.sequence import Sequence

Row = NDArray[np.float32]


def choose(
    logits: Row,
    sequence: Sequence,
    end_tokens: Collection[int],
    allowed: NDArray[np.bool_] | None = None,
    model: str = "",
) -> int:
    """The token that follows `sequence`. What is not `allowed` is gone before `top_k` counts."""
    if not is_sound(logits):
        raise EngineError(
            f"{model or 'The model'} computed NaN or infinity. Its file may be damaged: get it "
            "again, or try another quantization."
        )
    settings = sequence.settings
    if allowed is None:
        scores = adjusted(logits, sequence, end_tokens)
    else:  # the grammar says where the answer ends, whatever `ignore_eos` does
        scores = np.where(allowed, adjusted(logits, sequence, ()), np.float32(-np.inf))
    token = _native.sample(
        scores,
        settings.temperature,
        settings.top_k,
        settings.top_p,
        settings.min_p,
        sequence.seed,
        len(sequence.tokens),
    )
    if token < 0:
        raise EngineError(
            "logit_bias rules out every token that could come next. Leave at least one."
        )
    return token


def is_sound(logits: Row) -> bool:
    """Minus infinity is how some models rule a token out."""
    return math.isfinite(logits.max())


def adjusted(logits: Row, sequence: Sequence, end_tokens: Collection[int]) -> Row:
    """The logits with penalties and biases. `logits` itself is not changed."""
    settings = sequence.settings
    repeats = settings.repeat_penalty != 1 and settings.repeat_last_n != 0
    counts = settings.presence_penalty or settings.frequency_penalty
    if not (repeats or counts or settings.logit_bias or settings.ignore_eos):
        return logits

    logits = logits.copy()
    if repeats:  # as in llama.cpp: over the latest tokens, the prompt's included
        recent = np.array(sequence.tokens[-max(settings.repeat_last_n, 0) :])
        recent = recent[recent >= 0]  # the others stand for images
        seen, penalty = logits[recent], settings.repeat_penalty
        logits[recent] = np.where(seen > 0, seen / penalty, seen * penalty)
    if counts:  # as in OpenAI's API: over the whole answer
        tokens, times = np.unique(np.array(sequence.answer, np.int64), return_counts=True)
        logits[tokens] -= settings.presence_penalty + settings.frequency_penalty * times
    if settings.logit_bias:
        logits[list(settings.logit_bias)] += list(settings.logit_bias.values())
    if settings.ignore_eos:
        logits[list(end_tokens)] = -np.inf
    return logits


def probability(logits: Row, token: int) -> float:
    """Under the model's own distribution, whatever the settings."""
    return math.exp(float(logits[token]) - _log_total(logits))


def logprob(
    logits: Row, token: int, alternatives: int, piece: Callable[[int], bytes], model: str = ""
) -> Logprob:
    """Under the model's own distribution, whatever the settings."""
    log_total = _log_total(logits)

    def entry(token: int, top: tuple[Logprob, ...] = (), model: str = "") -> Logprob:
        return Logprob(token, piece(token), float(logits[token]) - log_total, top, model)

    return entry(token, tuple(map(entry, _native.likeliest(logits, alternatives))), model)


def _log_total(logits: Row) -> float:
    largest = logits.max()
    return float(largest) + float(np.log(np.exp(logits - largest).sum(dtype=np.float64)))
