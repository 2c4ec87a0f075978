"""Which loaded models give up memory for a new one."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tenuto.server.shares import Holding, next_cut


def after_cuts(holdings, budget, needed):
    """What each model is left with."""
    holdings = dict(holdings)
    while cut := next_cut(holdings, budget, lambda room: room >= needed):
        assert cut.kept_bytes < holdings[cut.model].held_bytes
        holdings[cut.model] = holdings[cut.model]._replace(held_bytes=cut.kept_bytes)
        holdings = {model: holding for model, holding in holdings.items() if holding.held_bytes}
    return {model: holding.held_bytes for model, holding in holdings.items()}


@pytest.mark.parametrize(
    ("needed", "busy", "left"),
    [
        (1100, False, {"embedder": 60, "chat": 1340}),
        (1300, False, {"embedder": 60, "chat": 840}),
        (2100, False, {"embedder": 60, "chat": 340}),
        (2150, False, {"chat": 340}),
        (2400, False, {"embedder": 60}),
        (9999, False, {}),
        (1150, True, {"chat": 1340}),  # nobody waits for its answers if that can be avoided
        (1300, True, {"embedder": 60, "chat": 840}),
    ],
)
def test_the_mildest_cuts_are_made(needed, busy, left):
    holdings = {"embedder": Holding(60, 60, False), "chat": Holding(1340, 340, busy)}
    assert after_cuts(holdings, 2500, needed) == left


@given(
    st.lists(st.tuples(st.integers(1, 50), st.integers(0, 50), st.booleans())), st.integers(0, 99)
)
def test_room_is_made_and_no_model_goes_that_could_have_stayed(sizes, needed):
    holdings = {
        n: Holding(least + more, least, busy) for n, (least, more, busy) in enumerate(sizes)
    }
    budget = sum(holding.held_bytes for holding in holdings.values())
    left = after_cuts(holdings, budget, needed)
    spare = budget - sum(left.values()) - needed
    assert spare >= 0 or not left
    assert all(holdings[gone].held_bytes > spare for gone in holdings.keys() - left.keys())
