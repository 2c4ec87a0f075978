"""The cascade equals its definition, token by token, whenever the large model catches up."""

import random
from dataclasses import replace

import numpy as np
import pytest

from support.pairs import Tiers, pace, resembling
from support.scripted import END_TOKEN, result
from tenuto.core.model import Capacity
from tenuto.core.sequence import Sequence, Shape
from tenuto.core.settings import Settings
from tenuto.decoding import draft_budget
from tenuto.decoding.plain import PlainDecoder
from tenuto.engine.job import Pause

PROMPT = b"abc abd "


def defined(tiers, threshold, plausibility, end=-100):
    """Greedy, with every model asked at every position: (writer, token) for each."""
    seen, answer = list(PROMPT), []
    while len(answer) < 80:
        name = token = None
        confidence = -1
        for tier, error in tiers:
            odds = np.exp(resembling(error, end)(seen))
            own = int(odds.argmax())
            stands = confidence >= threshold and token != END_TOKEN
            if stands and plausibility and own != token:
                stands = odds[token] >= plausibility * odds[own] and ord("1") not in (own, token)
            if not stands:
                name, token, confidence = tier, own, odds[own] / odds.sum()
        if token == END_TOKEN:
            break
        seen.append(token)
        answer.append((name, token))
    return answer


@pytest.mark.parametrize("middle", [False, True])
@pytest.mark.parametrize("end", [-100, -1])
@pytest.mark.parametrize(
    ("threshold", "plausibility"), [(0.3, 0.1), (0.6, 0), (0.8, 0.5), (0.1, 1)]
)
def test_each_token_is_as_defined_and_names_its_writer(middle, end, threshold, plausibility):
    rig = Tiers(error=2, end=end)
    decoder = rig.cascade(middle=middle, threshold=threshold, plausibility=plausibility)
    answer = rig.run(PROMPT, 80, decoder=decoder, temperature=0, logprobs=True)
    tiers = [("small", 2), *[("middle", 1)] * middle, ("large", 0)]
    expected = defined(tiers, threshold, plausibility, end)
    assert [(entry.model, entry.token) for entry in answer.logprobs] == expected
    names = [name for name, _ in expected]
    assert answer.tokens_by_model == {name: names.count(name) for name in names}
    assert end == -1 or len(answer.tokens_by_model) == len(tiers)


def test_the_large_model_catches_up_on_several_tokens_at_once():
    rig = Tiers(error=0.5)
    answer = rig.run(PROMPT, 200, decoder=rig.cascade(), temperature=0)
    assert len(rig.model.steps) < 200 / 3 and answer.timings.prompt_n == len(PROMPT)


def test_unchecked_the_large_model_runs_only_for_its_own_tokens():
    rig = Tiers()
    answer = rig.run(PROMPT, 99, decoder=rig.cascade(threshold=0.4, plausibility=0), temperature=0)
    rows = sum(span.rows for step in rig.model.steps for span in step)
    assert rows == answer.tokens_by_model["large"] < 50


def test_all_tiers_follow_the_grammar():
    rig, shape = Tiers(error=2), Shape(grammar='start: /([ab]{3} ){6}/ "."')
    sequence = Sequence(tuple(PROMPT), Settings(), 1, 60, shape=shape)
    job = rig.restore(sequence, decoder=rig.cascade(middle=True))
    rig.finish()
    assert [len(word) for word in result(job).text.split()] == [3] * 6 + [1]
    assert len(result(job).tokens_by_model) > 1


def test_the_large_model_goes_on_beyond_the_small_ones_context():
    rig = Tiers(error=0)
    rig.small = replace(rig.small, own_context=20)
    answer = rig.run(PROMPT, 40, decoder=rig.cascade(threshold=0.01), temperature=0, logprobs=True)
    assert [entry.model for entry in answer.logprobs] == ["small"] * 13 + ["large"] * 27


@pytest.mark.parametrize(("rewinds", "in_turn"), [(True, False), (False, False), (True, True)])
def test_whatever_happens_around_it_a_team_gives_its_solo_answer(rewinds, in_turn, monkeypatch):
    kinds = [
        Tiers.speculation,
        Tiers.cascade,
        lambda rig: rig.cascade(middle=True),
        lambda rig: PlainDecoder(rig.large),
    ]
    for seed in range(4):
        seeded, jobs = random.Random(seed), {}
        capacity = Capacity(128, 256, 3, step_tokens=24, step_rows=12, checkpoint_bytes=99)
        rig = Tiers(capacity, rewinds, in_turn=in_turn)
        for _ in range(60):
            job, action = seeded.choice([*jobs, None]), seeded.random()
            if job is None:
                kind, prompt = seeded.choice(kinds), PROMPT * seeded.randint(1, 5)
                jobs[rig.submit(prompt, 30, len(jobs), kind(rig), logprobs=True)] = kind
            elif action < 0.2:
                rig.pause(job)
            elif action < 0.3:
                rig.engine.swap_out(job)
            elif action < 0.36:
                jobs[rig.restore(*rig.engine.snapshot(job), jobs[job](rig))] = jobs[job]
            else:
                rig.resume(job)
            vars(rig.large.pace).update(vars(pace(seeded.choice([0.01, 1]), seeded.choice([0, 9]))))
            rig.steps(seeded.randint(0, 12))
            assert not in_turn or sum(model.cells_used > 0 for model in rig.engine.runners) <= 1
        for job in jobs:
            rig.engine.resume(job, frozenset(Pause))
        rig.finish()
        with monkeypatch.context() as patch:
            patch.setattr(draft_budget, "MAX_GUESSES", 0)
            for job, kind in jobs.items():
                alone, made = Tiers(), job.sequence
                expected = alone.run(made.prompt, 30, made.seed, kind(alone), logprobs=True)
                assert result(job).logprobs == expected.logprobs


def test_more_teams_than_slots_wait_their_turn_and_compute_nothing_twice(monkeypatch):
    monkeypatch.setattr(draft_budget, "MAX_GUESSES", 0)
    rig = Tiers(Capacity(128, 1024, slots=2))
    for number in range(6):
        rig.submit([number] * 10, 20, decoder=rig.cascade())
    rig.finish()
    assert rig.model.computed == rig.small.model.computed == 6 * 29


def test_a_long_answer_on_one_model_does_not_hold_up_another_model():
    rig = Tiers()
    long = rig.submit(PROMPT, 400, decoder=PlainDecoder(rig.middle))
    short = rig.submit(PROMPT, 3, decoder=PlainDecoder(rig.large))
    rig.steps(6)
    assert short.finished and len(long.sequence.segments) == 3


@pytest.mark.parametrize("kind", [Tiers.speculation, Tiers.cascade])
def test_teams_that_share_a_prompt_share_its_cells(kind):
    rig = Tiers(Capacity(512, 1400, slots=8))  # four, if they shared nothing
    jobs = [rig.submit(PROMPT * 38, 24, seed, kind(rig)) for seed in range(8)]
    holders = [rig.cache.slots_taken for _ in iter(rig.engine.step, False)]
    assert max(holders) == 8 and rig.model.computed < 304 + 8 * 24 * 3
    assert all(len(result(job).tokens) == 24 for job in jobs)


def test_a_model_that_fails_to_load_in_its_turn_loses_no_slot(monkeypatch):
    rig = Tiers(Capacity(128, 128, slots=1), in_turn=True)
    with monkeypatch.context() as patch:
        patch.setattr(rig.small.model, "adopt", lambda *_: 1 / 0)
        failed = rig.submit(PROMPT, 30, decoder=rig.cascade())
        rig.finish()
    assert failed.generation.final_state == "failed"
    assert len(rig.run(PROMPT, 30, decoder=rig.cascade()).tokens) == 30
