"""What is computed once and used again."""

import pytest

from support.scripted import Rig, ScriptedModel, result, solo
from tenuto.core.model import Capacity
from tenuto.engine.cache import CHECKPOINT_MARGIN

SYSTEM = list(range(100, 200))


@pytest.mark.parametrize("rewinds", [True, False])
def test_a_later_turn_computes_only_its_new_tokens(rewinds):
    rig = Rig(ScriptedModel(rewinds=rewinds))
    first = rig.run(b"one conversation", cache_salt="own")
    rig.run(b"only another", cache_salt="own")
    turn = [*b"one conversation", *first.tokens, *b"more"]
    second = rig.run(turn, cache_salt="own")
    assert second.tokens == solo(turn)
    assert (second.timings.cache_n, second.timings.prompt_n) == (len(turn) - 5, 5)


def test_a_repeated_prompt_computes_its_last_token_again():
    rig = Rig()
    first, again = rig.run(b"the same"), rig.run(b"the same")
    assert (again.tokens, again.timings.prompt_n) == (first.tokens, 1)


def test_finished_conversations_keep_one_context_of_cells():
    rig = Rig()
    for number in range(8):
        rig.run([number] * 200)
    assert 0 < rig.cache.cells_used <= rig.model.capacity.context


def test_visitors_who_come_together_share_the_cells_of_one_system_prompt():
    rig = Rig()
    jobs = [rig.submit([*SYSTEM, number], system=100) for number in range(8)]
    rig.finish()
    assert [result(job).tokens for job in jobs] == [solo([*SYSTEM, n]) for n in range(8)]
    assert rig.cache.cells_used == len(SYSTEM) + 8 * 8 == rig.model.computed


def test_a_visitor_does_not_spoil_anothers_conversation():
    rig = Rig()
    rig.run([*SYSTEM, *b"my long question"], system=100)
    assert rig.run([*SYSTEM, *b"another question"], system=100).timings.cache_n == len(SYSTEM)
    assert rig.run([*SYSTEM, *b"my long question"], 8).timings.prompt_n == 1


def test_only_the_same_salt_shares():
    rig = Rig()
    salts = ["a", "b", None, "a", None]
    cached = [rig.run(SYSTEM, cache_salt=salt).timings.cache_n for salt in salts]
    assert cached == [0, 0, 0, 99, 99]


@pytest.mark.parametrize(("rewinds", "computed"), [(True, 1), (False, CHECKPOINT_MARGIN + 10)])
def test_an_aborted_answer_that_is_sent_back_with_its_salt_is_cached(rewinds, computed):
    rig = Rig(ScriptedModel(rewinds=rewinds))
    aborted = rig.submit(SYSTEM, 50, cache_salt="own")
    while len(aborted.sequence.answer) < 13:  # three more than its reader saw
        rig.steps(1)
    rig.engine.cancel(aborted)
    rest = rig.run([*SYSTEM, *result(aborted).tokens[:10]], 40, cache_salt="own")
    assert (rest.tokens, rest.timings.prompt_n) == (solo(SYSTEM, 50)[10:], computed)


def test_a_model_that_cannot_rewind_learns_where_conversations_part():
    rig = Rig(ScriptedModel(rewinds=False))
    results = [rig.run([*SYSTEM, *[number] * 30], system=100) for number in range(3)]
    assert [done.timings.cache_n for done in results] == [0, 0, len(SYSTEM)]
    assert results[2].tokens == solo([*SYSTEM, *[2] * 30])


def test_shared_cells_count_once_against_the_pool():
    rig, system = Rig(ScriptedModel(Capacity(512, 1536, slots=8))), SYSTEM * 4
    jobs = [rig.submit([*system, number], 25) for number in range(8)]
    rig.steps(20)
    assert rig.engine.stats().running == 8
    rig.finish()
    assert [result(job).tokens for job in jobs] == [solo([*system, n], 25) for n in range(8)]
