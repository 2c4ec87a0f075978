"""Recurrent states go back to any token after a fallback, and then have the same bits as ever."""

from contextlib import closing, contextmanager

import pytest
from numpy.testing import assert_array_equal

from tenuto.backend import kernels
from tenuto.backend.llama import LlamaModel
from tenuto.backend.probe import try_model
from tenuto.backend.weights import Weights
from tenuto.core.model import Capacity, Span
from tenuto.formats.header import read_header
from tenuto.memory.placement import Placement

TOKENS = [5 + i * 37 % 250 for i in range(40)]
each_kind = pytest.mark.parametrize("architecture", ["qwen3next", "mamba2", "lfm2"])


@contextmanager
def loaded(path):
    with (
        closing(Weights(read_header(path), Placement(kernels.instruction_set()))) as weights,
        closing(LlamaModel(weights, Capacity(256, 256, 3, replays=True), 2)) as model,
    ):
        yield model


def assert_goes_on_rightly(model, length):
    got = model.forward([Span(0, length, TOKENS[length:], 1)])[0].copy()
    model.rewind(2, 0)
    assert_array_equal(got, model.forward([Span(2, 0, TOKENS, 1)])[0])


@each_kind
@pytest.mark.parametrize("right", range(7))
def test_any_guess_of_several_steps_can_be_the_first_wrong_one(tiny, architecture, right):
    guesses = [*TOKENS[10 : 10 + right], *[7] * (7 - right)]
    with loaded(tiny(architecture)) as model:
        model.forward([Span(0, 0, TOKENS[:10])])
        fallback = model.fallback(0, 10)
        for start, stop in ((0, 1), (1, 2), (2, 7)):
            model.forward([Span(0, 10 + start, guesses[start:stop], 1)])
            model.forward([Span(1, 3 * start if start < 2 else 6, [9, 9, 9], 1)])
        assert model.rewind(0, 10 + right, fallback) == 10 + right
        assert_goes_on_rightly(model, 10 + right)


@each_kind
def test_one_fallback_serves_round_after_round(tiny, architecture):
    with loaded(tiny(architecture)) as model:
        model.forward([Span(0, 0, TOKENS[:10])])
        fallback = model.fallback(0, 10)
        for start in range(10, 30, 2):
            model.forward([Span(0, start, [*TOKENS[start : start + 2], 7, 8], 4)])
            assert model.rewind(0, start + 2, fallback) == fallback.length == start + 2
        assert_goes_on_rightly(model, 30)


def test_a_step_with_a_neighbour_is_computed_again(tiny):
    with loaded(tiny("qwen3next")) as model:
        model.forward([Span(0, 0, TOKENS[:10])])
        fallback = model.fallback(0, 10)
        model.forward([Span(0, 10, TOKENS[10:12], 2)])
        model.forward([Span(1, 0, [9, 9], 1), Span(0, 12, TOKENS[12:14], 2)])
        model.forward([Span(0, 14, [TOKENS[14], 7], 2)])
        assert model.rewind(0, 15, fallback) == 12
        assert_goes_on_rightly(model, 12)


def test_a_neighbour_that_borrowed_the_state_keeps_it(tiny):
    with loaded(tiny("qwen3next")) as model:
        model.forward([Span(0, 0, TOKENS[:10])])
        fallback = model.fallback(0, 10)
        model.forward([Span(0, 10, TOKENS[10:14], 4)])
        model.fork(0, 1)
        assert model.rewind(0, 11, fallback) == 11
        theirs = model.forward([Span(1, 14, TOKENS[14:], 1)])[0].copy()
        assert_array_equal(model.forward([Span(0, 11, TOKENS[11:], 1)])[0], theirs)


@each_kind
@pytest.mark.parametrize("ours", [True, False])
def test_the_trial_finds_out_whether_a_model_replays(tiny, architecture, ours):
    placement = Placement(kernels.instruction_set() if ours else None)
    with closing(Weights(read_header(tiny(architecture)), placement)) as weights:
        *_, verdict = try_model(weights, 2, "f16")
    assert verdict.state.replays == ours
