"""Guesses change how many steps an answer takes, and nothing else."""

from dataclasses import replace

import numpy as np
import pytest

from support.pairs import Tiers, pace, resembling
from support.scripted import ByteVocabulary, ScriptedModel, events, reciting, result
from tenuto.core.events import Preview, PromptProgress, Text
from tenuto.core.model import Capacity
from tenuto.core.sequence import Sequence, Shape
from tenuto.core.settings import Settings
from tenuto.decoding.drafters.resumed import Resumed
from tenuto.decoding.drafters.runners_up import RunnersUp
from tenuto.decoding.plain import PlainDecoder
from tenuto.decoding.speculative import SpeculativeDecoder

PROMPT = b"abc abd abe abc "
SETTINGS = [
    {"temperature": 0},
    {"temperature": 1, "seed": 5, "top_logprobs": 2},
    {"repeat_penalty": 1.5, "frequency_penalty": 0.5},
    {"temperature": 0, "stop": ["b ", "ee"]},
]


def written(rig, decoder, prompt=PROMPT, length=60, **settings):
    job = rig.submit(prompt, length, decoder=decoder, **settings)
    rig.finish()
    return [event for event in events(job) if isinstance(event, Text)], result(job)


def plain(length=60, end=-100, **settings):
    rig = Tiers(end=end)
    return written(rig, PlainDecoder(rig.large), length=length, **settings)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("error", [0, 1, 100])  # always right, often right, random
@pytest.mark.parametrize("rewinds", [True, False])
def test_every_drafter_gives_the_same_events(error, settings, rewinds):
    rig = Tiers(error=error, rewinds=rewinds)
    texts, answer = written(rig, rig.speculation(), **settings)
    expected_texts, expected = plain(**settings)
    assert texts == expected_texts and answer.timings.draft_n
    assert replace(answer, timings=None) == replace(expected, timings=None)


def test_a_drafter_that_is_always_wrong_is_given_up():
    rig = Tiers()
    contrary = rig.add(ScriptedModel(script=reciting(b"z" * 400)), name="z", pace=pace(0.3))
    decoder = SpeculativeDecoder(rig.large, replace(contrary, assists=True))
    assert written(rig, decoder, b"a", 300)[0] == plain(300, prompt=b"a")[0]
    assert 0 < len(contrary.model.steps) < 60


def test_a_drafter_that_is_always_right_saves_most_steps_even_when_sampling():
    rig = Tiers(error=0)
    timings = written(rig, rig.speculation(), length=200, temperature=1)[1].timings
    assert len(rig.model.steps) < 200 / 3 and timings.draft_n_accepted > 130


def test_a_drafter_that_computes_nan_is_dropped():
    rig = Tiers()
    broken = rig.add(ScriptedModel(script=lambda _: np.full(257, np.nan)), pace=pace(0.01))
    assert written(rig, SpeculativeDecoder(rig.large, broken))[0] == plain()[0]
    assert (
        sum(span.rows for step in broken.model.steps for span in step) == 2
    )  # and once more, alone


def test_lookup_copies_from_the_prompt():
    text = bytes(range(30, 127))
    rig = Tiers()
    copier = rig.add(ScriptedModel(script=reciting(text, after=len(text))), pace=pace(1))
    assert written(rig, SpeculativeDecoder(copier), text, 200)[1].text == text.decode()
    assert sum(span.rows > 0 for step in copier.model.steps for span in step) < 25


@pytest.mark.parametrize("length", [1, 2, 3, 7])
def test_guesses_stay_within_the_length(length):
    rig = Tiers(error=0)
    answer = written(rig, rig.speculation(), length=length)[1]
    assert (answer.tokens, answer.finish_reason) == (plain(length)[1].tokens, "length")


def test_the_end_comes_where_it_would_have():
    for seed in range(10):
        rig = Tiers(error=0.2, end=0)
        answer = written(rig, rig.speculation(), seed=seed)[1]
        assert (answer.tokens, answer.finish_reason) == (plain(end=0, seed=seed)[1].tokens, "stop")


def test_a_grammar_holds_whatever_is_guessed():
    def answer(choose):
        rig, shape = Tiers(error=0), Shape(grammar='start: /([ab]{3} ){6}/ "."')
        job = rig.restore(
            Sequence(tuple(PROMPT), Settings(), 1, 60, shape=shape), None, choose(rig)
        )
        rig.finish()
        return result(job)

    guessed = answer(Tiers.speculation)
    assert guessed.text == answer(lambda rig: PlainDecoder(rig.large)).text
    assert len(guessed.text) == 25 and guessed.timings.draft_n_accepted


def test_a_drafter_with_a_shorter_context_drops_out():
    rig = Tiers()
    short = rig.add(ScriptedModel(Capacity(30, 30), script=resembling(0)), pace=pace(0.01))
    assert written(rig, SpeculativeDecoder(rig.large, short))[1].tokens == plain()[1].tokens
    assert max(span.start + len(span.tokens) for step in short.model.steps for span in step) > 25


def test_a_drafter_does_not_read_a_long_prompt_for_a_short_answer():
    rig = Tiers()
    drafter = replace(rig.small, pace=pace(0.2))

    def drafts(length):
        before = len(drafter.model.steps)
        written(rig, SpeculativeDecoder(rig.large, drafter), PROMPT * 20, length)
        return len(drafter.model.steps) > before

    assert [drafts(30), drafts(150), drafts(30)] == [False, True, True]  # it has the prompt by now


def test_the_drafter_is_no_part_of_the_prompt_or_its_progress():
    rig = Tiers(error=0)
    job = rig.submit(PROMPT * 3, 40, decoder=rig.speculation())
    rig.finish()
    kinds = [type(event) for event in events(job)]
    assert PromptProgress not in kinds[kinds.index(Text) :] and Preview not in kinds
    assert result(job).timings.prompt_n == len(PROMPT) * 3


def test_a_model_that_cannot_rewind_goes_back_only_to_the_start_of_the_round():
    rig = Tiers(error=3, rewinds=False)
    written(rig, rig.speculation(), length=200)
    assert rig.model.computed < 200 * 5


def test_a_preview_comes_before_the_prompt_is_read_and_never_passes_a_stop_string():
    rig, text = Tiers(), b"one two three STOP four five six"
    large, small = (rig.add(ScriptedModel(script=reciting(text)), pace=pace(s)) for s in (9, 0.01))
    decoder = SpeculativeDecoder(large, replace(small, assists=True))
    job = rig.submit(b"a", 99, decoder=decoder, preview=True, stop="STOP")
    rig.finish()
    assert isinstance(events(job)[0], Preview) and result(job).text == "one two three "
    committed = ""
    for event in events(job):
        committed += event.text if isinstance(event, Text) else ""
        assert not isinstance(event, Preview) or result(job).text.startswith(committed + event.text)


def test_a_wrong_preview_is_replaced():
    rig = Tiers()
    job = rig.submit(PROMPT, 200, decoder=rig.speculation(), preview=True, logit_bias={32: 2})
    rig.finish()
    final, committed, right = result(job).text, "", []
    for event in events(job):
        committed += event.text if isinstance(event, Text) else ""
        if isinstance(event, Preview):
            right.append(final.startswith(committed + event.text))
    assert 0.2 < np.mean(right) < 1 and final == plain(200, logit_bias={32: 2})[1].text


def test_what_a_grammar_forces_takes_few_steps():
    rig, text = Tiers(), "".join(map(chr, range(65, 91)))
    sequence = Sequence(tuple(PROMPT), Settings(), 1, 60, shape=Shape(grammar=f'start: "{text}"'))
    job = rig.restore(sequence, None, SpeculativeDecoder(rig.large))
    rig.finish()
    assert (result(job).text, len(rig.model.steps) < 8) == (text, True)


@pytest.mark.parametrize(
    ("first", "second", "shares"),
    [
        ({"cache_salt": "a"}, {"cache_salt": "a"}, True),
        ({"cache_salt": "a"}, {"cache_salt": "b"}, False),
        ({"cache_salt": "a", "user": "x"}, {"cache_salt": "a", "user": "y"}, False),
        ({}, {}, False),
    ],
)
def test_an_earlier_answer_helps_only_its_own_client(first, second, shares):
    rig, text = Tiers(), bytes(range(40, 120))
    writer = rig.add(ScriptedModel(script=reciting(text)), pace=pace(1))
    written(rig, SpeculativeDecoder(writer), b"!", 99, **first)
    answer = written(rig, SpeculativeDecoder(writer), b"#", 99, **second)[1]
    assert answer.text == text.decode()
    assert answer.timings.draft_n_accepted > 50 if shares else answer.timings.draft_n == 0


def test_the_row_after_a_wrong_guess_teaches_a_later_one():
    drafter, rows = RunnersUp(), np.eye(9)[[7, 8]]
    drafter.checked([1, 2, 3], rows, None)  # 3 was the wrong guess
    guesses = (drafter.guess(Sequence((5, last), Settings(), 1, 9)) for last in (2, 3, 4))
    assert [guess and guess.token for guess in guesses] == [7, 8, None]


@pytest.mark.parametrize(
    ("changed", "expected"), [(b"Ca", b'"'), (b'Cairo"', b","), (b'Y", ', b"u")]
)
def test_a_repeat_is_resumed_after_a_changed_word(changed, expected):
    sequence = Sequence(tuple(b'city: "Rome", units; "a" b; city: "' + changed), Settings(), 1, 9)
    drafter = Resumed(ByteVocabulary())
    drafter.begin(sequence, None)
    assert drafter.guess(sequence).token == ord(expected)


def test_a_drafter_that_was_timed_in_a_slow_spell_is_used_after_it():
    rig = Tiers(error=0)
    small = replace(rig.small, pace=pace(1))
    written(rig, SpeculativeDecoder(replace(rig.large, pace=pace(100)), small))
    before = len(small.model.steps)
    written(rig, SpeculativeDecoder(rig.large, small))
    assert len(small.model.steps) > before + 3


def test_guessing_keeps_a_recurrent_models_checkpoints_for_the_next_turn():
    rig = Tiers(error=3, rewinds=False)
    decoder = SpeculativeDecoder(replace(rig.large, recurrent=True), rig.small)
    answer = written(rig, decoder, PROMPT * 4, 200, cache_salt="a")[1]
    assert answer.timings.draft_n > answer.timings.draft_n_accepted > 0
    for prompt, most in (([*PROMPT * 4, *answer.tokens, 7], 30), ([*PROMPT * 4, 7], 10)):
        assert (
            written(rig, PlainDecoder(rig.large), prompt, 1, cache_salt="a")[1].timings.prompt_n
            < most
        )
