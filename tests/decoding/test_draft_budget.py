"""Lookup, and how far ahead it pays to guess."""

import math
import random

import pytest

from support.pairs import pace
from tenuto.decoding.draft_budget import DraftBudget
from tenuto.decoding.drafters.lookup import LONGEST, as_text, find
from tenuto.decoding.pace import Pace


def taken(chance, seconds=0, others=0, most=99):
    budget = DraftBudget(pace(1, others), most)
    while budget.take(chance, seconds):
        budget.spend(seconds)
    return len(budget.reaches)


def test_lookup_finds_the_latest_of_the_longest_matches():
    seeded = random.Random(0)
    for _ in range(200):
        alphabet = seeded.choice([[0, 1], [0xD800, 0xDC00, 0xFEFF, 200_000], range(40)])
        tokens = seeded.choices(alphabet, k=seeded.randint(1, 60))
        matches = [
            (length, end)
            for length in range(1, LONGEST + 1)
            for end in range(length, len(tokens))
            if tokens[end - length : end] == tokens[-length:]
        ]
        assert find(text := as_text(tokens), text) == (
            (tokens[max(matches)[1]], max(matches)[0]) if matches else None
        )


def test_surer_guesses_reach_further():
    reaches = [taken(chance) for chance in (0.05, 0.5, 0.8, 0.98)]
    assert reaches[0] == 0 and reaches == sorted(set(reaches))
    assert taken(0.98, most=2) == 2


def test_a_drafter_must_repay_its_own_steps():
    assert taken(0.7, seconds=0.1) > taken(0.7, seconds=0.4) > taken(0.7, seconds=0.7) == 0


def test_a_busy_machine_gets_no_guesses():
    reaches = [taken(0.95, others=others) for others in (0, 3, 16)]
    assert reaches[0] > reaches[1] > reaches[2] == 0


def test_a_mixture_of_experts_pays_more_for_each_guess():
    sparse = Pace(experts=0.9, used=0.25)
    sparse.record([1], 1)
    assert sparse.seconds(1) == pytest.approx(1) and 1.5 < sparse.seconds(2) < 1.7
    assert DraftBudget(pace(1), 9).take(0.4) and not DraftBudget(sparse, 9).take(0.4)


def test_nothing_is_guessed_before_a_step_has_been_timed():
    assert not DraftBudget(Pace(), 9).take(1)


@pytest.mark.parametrize(("weights", "token"), [(0.065, 0.015), (0.01, 0.02), (1.0, 0.01)])
def test_the_pace_learns_what_steps_cost_through_noise_and_interruptions(weights, token):
    learnt, seeded = Pace(), random.Random(0)
    for number in range(600):
        tokens = seeded.choice([1, 1, 2, 5, 8, 200])
        noise = 50 if number % 40 == 0 else seeded.uniform(0.9, 1.1)
        learnt.record([tokens], math.hypot(weights, token * tokens) * noise)
    for tokens in (1, 4, 16):
        assert learnt.seconds(tokens) == pytest.approx(math.hypot(weights, token * tokens), rel=0.1)


def gain(step, chance, drafting, seed):
    """Over plain decoding, for five answers on a host whose short steps cost `step(tokens)`."""
    learnt, seeded, seconds, written = Pace(), random.Random(seed), 0, 0
    for answer in range(1, 6):
        learnt.record([200], 200 * 0.15)
        while written < 200 * answer:
            budget = DraftBudget(learnt, 99)
            while budget.take(chance, drafting):
                budget.spend(drafting)
            count = len(budget.reaches)
            noisy = step(1 + count) * seeded.uniform(0.9, 1.1)
            learnt.record([1 + count], noisy, has_guesses=count > 0)
            seconds += step(1 + count) + count * drafting
            written += 1 + next((n for n in range(count) if seeded.random() > chance), count)
    return written / seconds


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("chance", [0.4, 0.67, 0.9])
@pytest.mark.parametrize("drafting", [0, 0.2])
@pytest.mark.parametrize(
    "step",
    [
        lambda n: 1 + 0.6 * (n - 1),  # four tokens cost 2.8 single steps
        lambda n: 1 + (n > 1) * (1.4 + 0.1 * n),  # as here, all at the second
        lambda n: n,
        lambda n: math.hypot(0.97, 0.25 * n),
    ],
    ids=["steep", "jump", "no gain", "good"],
)
def test_guessing_never_costs_and_gets_most_of_what_there_is(step, drafting, chance, seed):
    best = max(
        (1 - chance ** (n + 1)) / (1 - chance) / (step(n + 1) + n * drafting) for n in range(9)
    )
    assert gain(step, chance, drafting, seed) >= max(0.97, 0.75 * best)


def test_a_model_that_must_go_back_takes_only_surer_guesses():
    def takes(chance, going_back):
        return DraftBudget(pace(1), 9, going_back).take(chance)

    assert takes(0.2, 0) and takes(0.9, 1.2) and not takes(0.2, 1.2)


def test_a_preview_has_only_whole_and_likely_words():
    budget = DraftBudget(pace(1), 9)
    assert all(budget.take(chance) for chance in (0.99, 0.99, 0.99))
    assert budget.preview([b" one", b" tw", b"o", b" three"]) == b" one two"
    assert budget.preview([b" one", b" tw", b"o", b"fold"]) == b" one"
    assert budget.preview([b"wh", b"at", b"ever"]) == b""
