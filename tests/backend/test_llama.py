"""Whole models inside libllama: the same logits however they are batched, and close to stock's."""

from contextlib import closing, contextmanager

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.tiny import ARCHITECTURES, WINDOW
from tenuto import _native
from tenuto.backend.llama import LlamaModel
from tenuto.backend.weights import Weights
from tenuto.core.model import Capacity, Span
from tenuto.formats.header import read_header
from tenuto.memory.placement import Placement

SETS = _native.instruction_sets()
OURS = Placement(SETS[0])
TOKENS = [5 + i * 37 % 250 for i in range(48)]


@contextmanager
def loaded(path, placement=OURS, threads=2, cache_type="f16", cells=256):
    with (
        closing(Weights(read_header(path), placement)) as weights,
        closing(LlamaModel(weights, Capacity(cells, cells, 3), threads, cache_type)) as model,
    ):
        yield model
        assert not (weights.accelerator and weights.accelerator.declined)


def at_once(model, slot=0):
    return model.forward([Span(slot, 0, TOKENS, len(TOKENS))])[0].copy()


def scattered(model):
    """In pieces, beside a neighbour, with later positions in earlier cells."""
    model.forward([Span(1, 0, TOKENS[::-1])])
    rows, start = [], 0
    for step, size in enumerate([1, 17, 4, 1, 1, 8, 16]):
        if step == 3:
            model.rewind(1, 0)
        spans = [Span(0, start, TOKENS[start : start + size], size), Span(2, step, [7], 1)]
        rows += list(model.forward(spans)[0].copy())
        start += size
    return np.array(rows)


@pytest.mark.parametrize("instruction_set", SETS)
@pytest.mark.parametrize(
    ("architecture", "kind"),
    [
        *((name, "Q4_0") for name in ARCHITECTURES),
        *(("llama", k) for k in ("Q6_K", "Q3_K", "BF16", "IQ3_S")),
    ],
)
def test_logits_are_bit_identical_and_near_stocks(tiny, instruction_set, architecture, kind):
    path, placement = tiny(architecture, kind), Placement(instruction_set, widens=True)
    with loaded(path, placement, threads=1) as model:
        whole = at_once(model)
    with loaded(path, placement, threads=3) as model:
        assert_array_equal(scattered(model), whole)
    with loaded(path, Placement()) as model:
        # The median, since a near tie may send a token to another expert.
        assert np.median(abs(at_once(model) - whole)) < 0.03 * whole.std()


@pytest.mark.parametrize("architecture", ["llama", "granitemoe"])
def test_any_number_of_threads_gives_the_same_logits(tiny, architecture):
    def logits(threads):
        with loaded(tiny(architecture), threads=threads, cells=768) as model:
            model.forward([Span(0, 0, TOKENS * 10)])  # so many cells that threads split them
            spans = (Span(0, 480, TOKENS, 1), Span(0, 528, [7], 1), Span(0, 529, TOKENS[:3], 3))
            return np.vstack([model.forward([span])[0].copy() for span in spans])

    alone = logits(1)
    for threads in (2, 3, 4, 5, 7, 8, 13, 16, 31, 32, 48, 64):
        assert_array_equal(logits(threads), alone)


def test_a_quantized_cache_is_exact_too(tiny):
    with loaded(tiny(), cache_type="q8_0") as one, loaded(tiny(), cache_type="q8_0") as other:
        whole = at_once(one)
        assert_array_equal(scattered(other), whole)
    with loaded(tiny()) as model:
        assert_allclose(at_once(model), whole, atol=0.2 * whole.std())


@pytest.mark.parametrize("keeps_shared", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "granitemoe", "qwen3next"])
def test_mapped_weights_give_the_bits_of_packed_ones(tiny, architecture, keeps_shared):
    path, paged = tiny(architecture), Placement(SETS[0], mapped=True, keeps_shared=keeps_shared)
    with loaded(path, paged, threads=3) as mapped, loaded(path) as packed:
        assert_array_equal(scattered(mapped), at_once(packed))


@pytest.mark.parametrize(
    ("architecture", "kind"), [("llama", "IQ2_XXS"), ("granitemoe", "IQ3_XXS")]
)
def test_widened_weights_give_the_bits_of_those_left_as_they_are(tiny, architecture, kind):
    path = tiny(architecture, kind)
    with loaded(path, Placement(SETS[0], widens=True)) as wide, loaded(path, threads=3) as narrow:
        assert_array_equal(scattered(narrow), at_once(wide))


def test_conversations_keep_only_their_windows_and_lose_no_bit(tiny):
    """Their 3,000 tokens go through a cache of 768 cells, which forks must not clog."""
    tokens, capacity = TOKENS * 21, Capacity(1024, 4096, 3, window=WINDOW, window_cells=4 * WINDOW)
    with closing(Weights(read_header(tiny("gemma2")), OURS)) as weights:
        with closing(LlamaModel(weights, Capacity(1024, 1024), 2)) as whole:
            whole.forward([Span(0, 0, tokens[:500])])
            expected = whole.forward([Span(0, 500, tokens[500:1000], 1)])[0].copy()
        with closing(LlamaModel(weights, capacity, 2)) as model:
            for start in range(0, 1000, 100):
                if start in (300, 600):
                    model.fork(0, start // 300)
                slots = range(min(3, 1 + start // 300))
                spans = [Span(slot, start, tokens[start : start + 100], 1) for slot in slots]
                results = [logits.copy() for logits in model.forward(spans)]
            for logits in results:
                assert_array_equal(logits, expected)
            assert not model.can_rewind(2, 1000 - 4 * WINDOW)
            assert model.rewind(2, 999) == 999
            assert_array_equal(model.forward([Span(2, 999, tokens[999:1000], 1)])[0], expected)


@pytest.mark.skipif(not psutil.LINUX, reason="it looks into /proc")
def test_a_paged_model_is_mapped_read_only_and_not_read_at_load(tiny):
    path = tiny("granitemoe", "Q8_0")

    def mapping():
        (own,) = [m for m in psutil.Process().memory_maps(grouped=False) if m.path == str(path)]
        return own

    with loaded(path, Placement(SETS[0], mapped=True)):
        assert (mapping().perms, mapping().rss) == ("r--s", 0)
    with loaded(path, Placement(mapped=True)):
        assert mapping().rss > path.stat().st_size / 2


@pytest.mark.real
def test_a_real_model_is_bit_identical(smollm2):
    with loaded(smollm2, threads=1) as one, loaded(smollm2, threads=2) as other:
        assert_array_equal(scattered(other), at_once(one))


def test_stock_models_are_left_alone(tiny):
    with loaded(tiny()) as ours, loaded(tiny(), Placement()) as stock:
        before = at_once(stock)
        assert not np.array_equal(at_once(ours), before)
        stock.rewind(0, 0)
        assert_array_equal(at_once(stock), before)


@pytest.mark.parametrize(
    ("architecture", "kept"), [("llama", 30), ("gemma2", 30), ("qwen3next", 0)]
)
def test_rewind_says_how_much_it_kept(tiny, architecture, kept):
    with loaded(tiny(architecture)) as model:
        whole = at_once(model)
        assert model.rewind(0, 30) == kept
        assert_array_equal(model.forward([Span(0, kept, TOKENS[kept:], 1)])[0], whole[-1:])


def test_rewind_notices_that_a_window_has_lost_its_cells(tiny):
    with loaded(tiny("gemma2")) as model:
        model.forward([Span(0, 0, TOKENS * 5)])
        model.rewind(0, 200)
        for position in range(56):  # fills the pool, and wraps round into the first slot's cells
            model.forward([Span(1, position, [9])])
        model.rewind(1, 0)
        whole = at_once(model, slot=2)
        kept = model.rewind(0, 2 * WINDOW)
        assert_array_equal(model.forward([Span(0, kept, TOKENS[kept:], 1)])[0], whole[-1:])


@pytest.mark.skipif(not psutil.LINUX, reason="pages are discarded with madvise")
def test_an_unused_pool_is_not_resident(tiny):
    before = psutil.Process().memory_info().rss
    with loaded(tiny(), cells=2**19):  # 512 MiB
        assert psutil.Process().memory_info().rss - before < 2**28


@pytest.mark.parametrize("instruction_set", SETS)
@pytest.mark.parametrize("mapped", [False, True])
def test_a_shortlist_gives_its_tokens_the_same_logits_and_the_others_none(
    tiny, instruction_set, mapped
):
    blocks = bytes([1, 1, 0, 1, 0, 0, 1, 0, 1])
    with loaded(tiny(), Placement(instruction_set, mapped)) as model:
        whole = model.forward([Span(0, 0, TOKENS, 2)])[0].copy()
        cut = model.forward([Span(1, 0, TOKENS, 2, shortlist=blocks)])[0].copy()
        model.rewind(1, 0)
        shared = model.forward([Span(1, 0, TOKENS, 2, shortlist=blocks), Span(2, 0, [7], 1)])[0]
        assert_array_equal(shared, whole)
    listed = np.repeat(list(blocks), 32)[: whole.shape[1]]
    assert_array_equal(cut, np.where(listed, whole, -np.inf))
