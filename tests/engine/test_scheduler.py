from hypothesis import given
from hypothesis import strategies as st

from tenuto.core.sharing import common_prefix
from tenuto.engine.scheduler import Demand, Work, admit, allot, step_tokens

WORK = st.lists(st.tuples(st.integers(0, 99), st.integers(1, 4)).map(lambda t: Work(sum(t), t[1])))


def test_admission_is_in_order_and_leaves_room_to_grow():
    assert admit([Demand(600, False)] * 4, cells=1024, slots=8) == 1
    assert admit([Demand(500, True), Demand(500, True)], cells=1024, slots=8) == 2
    assert admit([Demand(500, True), Demand(500, False)], cells=1024, slots=8) == 1
    assert admit([Demand(10, True), Demand(1020, False), Demand(10, False)], 1024, 8) == 1
    assert admit([Demand(1, False)] * 4, cells=1024, slots=3) == 3


def test_streams_go_before_prompts():
    assert allot([Work(900, 1), Work(1, 1), Work(50, 1), Work(1, 1)], 32, 8) == [15, 1, 15, 1]


@given(WORK, st.integers(4, 200), st.integers(4, 16))
def test_a_step_keeps_its_limits_and_makes_progress(work, tokens, rows):
    grants = allot(work, tokens, rows)
    pairs = list(zip(work, grants, strict=True))
    assert bool(work) <= sum(grants) <= tokens
    assert sum(w.rows for w, grant in pairs if grant == w.missing) <= rows
    assert all(grant == w.missing or 0 <= grant <= w.missing - w.rows for w, grant in pairs)


def test_a_step_follows_the_measured_speed():
    assert step_tokens(5_000_000, budget_ms=200, streams=0, limit=512) == 40
    assert step_tokens(1_000, budget_ms=200, streams=0, limit=512) == 512
    assert step_tokens(10**9, budget_ms=200, streams=30, limit=512) > 30


@given(*[st.lists(st.integers(0, 2))] * 3)
def test_common_prefix(start, a, b):
    shared = common_prefix(start + a, start + b) - len(start)
    assert shared >= 0 and a[:shared] == b[:shared]
    assert shared == min(len(a), len(b)) or a[shared] != b[shared]
