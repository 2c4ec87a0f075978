from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tenuto import _native
from tenuto.core.errors import EngineError
from tenuto.core.sequence import Segment, Sequence
from tenuto.core.settings import Settings
from tenuto.decoding import sampling

PROBABILITIES = np.array([0.05, 0.4, 0.1, 0.25, 0.2])
LOGITS = np.log(PROBABILITIES).astype(np.float32) + 3


def sequence(prompt=(0,), answer=(), seed=0, **settings):
    made = Sequence(tuple(prompt), Settings(**{"top_k": 0, "top_p": 1} | settings), seed, 100)
    made.append(Segment("model", tuple(answer), b""))
    return made


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
        ({"min_p": 0.2}, [0, 0.4, 0.1, 0.25, 0.2]),
        ({"logit_bias": {1: -np.inf, 0: np.log(8)}}, [0.4, 0, 0.1, 0.25, 0.2]),
        ({"ignore_eos": True}, [0.05, 0.4, 0.1, 0.25, 0]),
    ],
)
def test_tokens_follow_the_distribution(settings, weights):
    drawn, made = Counter(), sequence(**{"temperature": 1} | settings)
    for made.seed in range(8000):
        drawn[sampling.choose(LOGITS, made, end_tokens={4})] += 1
    assert sorted(drawn) == list(np.flatnonzero(weights))
    shares = [drawn[token] / 8000 for token in range(5)]
    assert shares == pytest.approx(np.divide(weights, np.sum(weights)), abs=0.02)


def test_noise_depends_on_seed_position_and_token_alone():
    flat = np.zeros(1000, np.float32)
    draws = {(s, p): _native.sample(flat, 1, 0, 1, 0, s, p) for s in range(20) for p in range(20)}
    assert len(set(draws.values())) > 300
    for (seed, position), winner in draws.items():
        fewer = np.where(np.arange(1000) % 7 == winner % 7, 0, -np.inf).astype(np.float32)
        assert _native.sample(fewer, 1, 0, 1, 0, seed, position) == winner


def test_a_wide_nucleus_is_whole():
    logits = -np.arange(5000, dtype=np.float32) * 1e-6
    drawn = [_native.sample(logits, 1, 0, 0.5, 0, seed, 0) for seed in range(300)]
    assert 2400 < max(drawn) < 2500


@given(st.lists(st.integers(-9, 9), max_size=200), st.integers(0, 210))
def test_likeliest_is_a_stable_sort(values, count):
    logits = np.array(values, np.float32)
    assert _native.likeliest(logits, count) == list(np.argsort(-logits, kind="stable")[:count])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"repeat_penalty": 2, "repeat_last_n": -1}, [1, -4, 1, 2]),
        ({"repeat_penalty": 2, "repeat_last_n": 3}, [2, -4, 1, 2]),
        ({"repeat_penalty": 2, "repeat_last_n": 0}, [2, -2, 2, 2]),
        ({"presence_penalty": 0.5}, [2, -2.5, 1.5, 2]),
        ({"frequency_penalty": 0.5}, [2, -2.5, 1, 2]),
    ],
)
def test_penalties(settings, expected):
    logits = np.array([2, -2, 2, 2], np.float32)
    assert list(sampling.adjusted(logits, sequence([0], [1, 2, 2], **settings), ())) == expected
    assert list(logits) == [2, -2, 2, 2]


def test_logprobs_are_the_models_own():
    entry = sampling.logprob(LOGITS, 2, 2, lambda token: b"abcde"[token : token + 1])
    assert (entry.text, [other.text for other in entry.top]) == ("c", ["b", "d"])
    assert np.exp([e.logprob for e in (entry, *entry.top)]) == pytest.approx([0.1, 0.4, 0.25])


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_broken_logits_are_an_error(temperature, bad):
    with pytest.raises(EngineError, match="NaN or infinity"):
        sampling.choose(np.array([0, bad, 1], np.float32), sequence(temperature=temperature), ())


def test_ruling_out_every_token_is_an_error():
    with pytest.raises(EngineError, match="logit_bias"):
        sampling.choose(LOGITS, sequence(logit_bias=dict.fromkeys(range(5), -np.inf)), ())
