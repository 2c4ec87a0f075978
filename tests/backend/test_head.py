"""MTP heads on random weights: their logits, and what they may see."""

from contextlib import closing, contextmanager
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.recorded import LETTERS, TOKENS, convert_with_head
from tenuto.backend import kernels
from tenuto.backend.llama import LlamaModel
from tenuto.backend.weights import Weights
from tenuto.core.model import Capacity, Span
from tenuto.formats.header import read_header
from tenuto.memory.placement import Placement

NAMES = ["qwen3next", "qwen35", "qwen35moe", "gemma4"]
SURE = len(TOKENS) - 2


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return cache(lambda name: convert_with_head(tmp_path_factory.mktemp(name), name))


@contextmanager
def loaded(path, head, *_):
    placement = Placement(kernels.instruction_set(), with_head=head == path)
    with (
        closing(Weights(read_header(path), placement)) as weights,
        closing(
            LlamaModel(weights, Capacity(256, 512, 2), 2, head=head and read_header(head))
        ) as model,
    ):
        yield model
        assert not weights.accelerator.misread


def guesses(reader):
    lengths = range(SURE, len(TOKENS) + 1)
    return np.array([reader.guess(TOKENS[:n], SURE, b"")[LETTERS].copy() for n in lengths])


@pytest.mark.parametrize("name", NAMES)
def test_three_guesses_in_a_row_have_the_references_logits(files, name):
    with loaded(*files(name)) as model:
        reader = model.head.open()
        model.forward([Span(0, 0, TOKENS[: SURE - 1], 1, head=reader)])
        got = guesses(reader)
    expected = np.array(files(name)[2])
    # The cells are halves, which Gemma's unscaled attention magnifies.
    assert_allclose(got, expected, atol=0.05 if name == "gemma4" else 0.01)


@pytest.mark.parametrize("name", NAMES)
def test_earlier_rounds_wrong_guesses_and_a_neighbour_change_no_guess(files, name):
    with loaded(*files(name)) as model:
        reader = model.head.open()
        model.forward([Span(0, 0, TOKENS[: SURE - 1], 1, head=reader)])
        expected = guesses(reader)
    with loaded(*files(name)) as model:
        reader, other = model.head.open(), model.head.open()
        model.forward([Span(0, 0, [7] * 9, 1, head=other), Span(1, 0, TOKENS[:20], 1, head=reader)])
        for tokens in (TOKENS[:21], [*TOKENS[:21], 9]):
            assert reader.guess(tokens, 21, b"") is not None
        assert other.guess([7] * 10, 10, b"") is not None
        model.forward([Span(1, 20, [*TOKENS[20 : SURE - 1], 8, 8], 3, head=reader)])
        assert_array_equal(guesses(reader), expected)


@pytest.mark.parametrize("name", NAMES)
def test_a_head_changes_none_of_the_models_logits(files, name):
    def logits(head):
        with loaded(files(name)[0], head) as model:
            return model.forward([Span(0, 0, TOKENS, 2)])[0].copy()

    assert_array_equal(logits(files(name)[1]), logits(None))


def test_an_assistant_never_attends_to_whoever_has_its_slot_now(files):
    with loaded(*files("gemma4")) as model:
        reader = model.head.open()
        model.forward([Span(0, 0, TOKENS[:9], 1, head=reader)])
        model.rewind(0, 0)
        model.forward([Span(0, 0, [7] * 12, 1)])
        assert reader.guess(TOKENS[:10], 10, b"") is None


def test_a_place_that_was_skipped_ends_the_round(files):
    with loaded(*files("qwen35")) as model:
        reader = model.head.open()
        assert reader.guess(TOKENS[:10], 10, b"") is None
        model.forward([Span(0, 0, TOKENS[:9], 1, head=reader)])
        assert reader.guess(TOKENS[:11], 10, b"") is None
