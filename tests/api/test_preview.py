import math
import threading
from contextlib import AbstractContextManager
from queue import SimpleQueue

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tenuto
from support.piped import piped_reply, result_of
from support.serving import eventually
from tenuto import Done, Failed, Logprob, Notice, Preview, PromptProgress, Text
from tenuto.api import preview as previewing
from tenuto.api.preview.guess import MAX_SHOWN_TOKENS, RESERVE_TOKENS, Guess
from tenuto.api.preview.guesser import BURST_TOKENS, continuing, tokens_of

SKY = ["The", " sky", " is", " bl", "ue", "."]


def guessing(committed, *tokens):
    """Each token is its text, which is certain, or that and its probability."""
    guess = Guess()
    guess.begin()
    for token in (committed, *tokens) if committed else tokens:
        guess.add(*((token, 1.0) if isinstance(token, str) else token))
    guess.commit(committed)
    return guess


class Small:
    """Goes on with `tokens`, if the prefill is a start of them."""

    def __init__(self, tokens=SKY):
        self.tokens, self.requests = tokens, []

    def chat(self, messages, *, max_tokens, **_):
        prefill = messages[-1].content if messages[-1].role == "assistant" else ""
        self.requests.append(prefill)
        starts = ["".join(self.tokens[:count]) for count in range(len(self.tokens))]
        rest = self.tokens[starts.index(prefill) :] if prefill in starts else []
        events = [Text(text, (0,), (Logprob(0, b"", 0.0),)) for text in rest[:max_tokens]]
        reason = "length" if len(rest) >= max_tokens else "stop"
        return piped_reply(*events, Done(result_of("", reason)))[0]


def no_guesser_is_left():
    return not any(thread.name == "tenuto-preview" for thread in threading.enumerate())


def until(events, wanted):
    seen = []
    while wanted not in seen:
        seen.append(next(events))
    return seen


@pytest.fixture(autouse=True)
def quick_frames(monkeypatch):
    monkeypatch.setattr(previewing, "FRAME_SECONDS", 0.002)


@pytest.mark.parametrize(
    ("tokens", "shown"),
    [
        ([" is", " bl"], " is"),
        ([" is", " bl", "ue"], " is"),
        ([" is", " blue", ""], " is blue"),
        ([" is", " blue", ".", "\n"], " is blue."),
        ([" is", "n", "'t"], ""),
        ([" is", " ", "1", ("2", 0.01)], " is"),
        (["是", "蓝"], "是蓝"),
    ],
)
def test_only_whole_words_are_shown(tokens, shown):
    assert guessing("It", *tokens).show() == shown


def test_a_doubt_is_waited_out_if_it_is_near_and_risked_if_it_is_far():
    doubt = (" red", 0.5), " now", "."
    assert guessing("It", " is", *doubt).show() == " is"
    far = guessing("It", " is", " as", " we", " see", *doubt)
    assert far.show() == " is as we see red now."
    far.commit(" is as we see")
    assert far.show() == " red now."  # what has been shown does not shrink and grow again
    assert guessing("", ("Red", 0.1), " it", (" is", 0.05), ".").show() == "Red it"


def test_a_preview_ends_where_it_is_unlikely_as_a_whole():
    sure = [" a"] * 8
    assert (
        guessing("It", *sure, (" b", 0.7), (" c", 0.7), (" d", 0.7), ".").show().endswith("a b c")
    )


def test_a_guess_is_kept_while_it_is_confirmed_in_any_pieces():
    guess = guessing("", *SKY, "")
    for piece, left in [("Th", "e sky is blue."), ("e sky ", "is blue."), ("is blue.", "")]:
        assert guess.show()
        guess.commit(piece)
        assert (guess.show(), guess.begin()) == (left, None)
    guess.commit(" And")
    assert guess.begin() == "The sky is blue. And"


@pytest.mark.parametrize(
    ("committed", "prefill"),
    [
        ("The sea ", "The sea"),
        ("The sea is gre", "The sea is"),
        ("The sea,", "The sea,"),
        ("The se", "The se"),  # from "The", it would say "sky" again
    ],
)
def test_after_a_miss_it_starts_again_before_an_unfinished_word(committed, prefill):
    guess = guessing("", *SKY)
    guess.show()
    guess.commit(committed)
    assert not guess.add(" stale", 1.0)
    assert (guess.show(), guess.begin()) == ("", prefill)


def test_a_word_that_it_cannot_guess_is_given_to_it():
    guess = Guess()
    guess.commit("The sea is gre")
    assert guess.begin() == "The sea is"
    assert not guess.add(" blue", 1.0)
    assert guess.begin() == "The sea is gre"
    guess.add("en", 1.0), guess.add(".", 1.0)
    assert guess.show() == "en."


def test_it_rests_when_far_ahead_or_in_doubt_or_getting_nowhere():
    far = guessing("a", *[" a"] * (MAX_SHOWN_TOKENS + RESERVE_TOKENS))
    assert (far.show(), far.begin()) == (" a" * MAX_SHOWN_TOKENS, None)
    far.commit(" a")
    assert far.begin()
    assert guessing("a", *[(" a", 0.2)] * RESERVE_TOKENS).begin() is None
    assert guessing("", "\n").begin() is None


PIECES = st.sampled_from(["a", " a", " ", "b", " ab", ".", "\n", "字"])


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from("bgggc"), PIECES, st.floats(0.3, 1)), max_size=50))
def test_nothing_is_taken_back_unless_it_is_contradicted(steps):
    guess, shown, committed = Guess(), Preview(""), ""
    for action, piece, probability in steps:
        if action == "c":
            guess.commit(piece)
            shown, committed = shown.after(piece), committed + piece
        elif action == "g":
            guess.add(piece, probability)
        elif (prefill := guess.begin()) is not None:
            assert prefill.startswith(committed) or committed.startswith(prefill)
        assert guess.show().startswith(shown.text)
        shown = Preview(guess.show())


def test_a_character_of_several_tokens_is_one_guess_and_half_of_one_is_none():
    half = (Logprob(0, b"", math.log(0.5)),)
    events = [Text(text, (0,), half) for text in ("", "é", "\ufffd")]
    reply, _ = piped_reply(*events, Done(result_of("", "length")))
    assert list(tokens_of(reply)) == [("é", pytest.approx(0.25))]


def test_a_reply_is_previewed_before_it_speaks_and_its_events_pass_unchanged():
    reply, emit = piped_reply()
    events = tenuto.preview(reply, Small(), "Why?")
    until(events, Preview("The sky is blue."))
    own = [Notice("Hm."), Text("The", (1,)), Text(" sea", (2,)), Done(result_of("The sea"))]
    for event in [Preview("its own"), *own]:
        emit(event)
    assert list(events) == own
    eventually(no_guesser_is_left)


def test_pieces_of_text_from_a_call_that_blocks_are_previewed():
    pieces, answered = SimpleQueue(), threading.Event()
    events = tenuto.preview(lambda: answered.wait() and iter(pieces.get, 0), Small(), "Why?")
    until(events, Preview("The sky is blue."))
    answered.set()
    for piece in (None, "The", 0):
        pieces.put(piece)
    assert list(events) == [Text("The", ()), Preview("")]


def test_a_prefill_of_the_main_model_is_the_small_one_s_too():
    messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "The sky"}]
    until(tenuto.preview(piped_reply()[0], Small(), messages), Preview(" is blue."))


def test_thinking_clears_the_preview_until_the_answer_begins():
    reply, emit = piped_reply()
    events = tenuto.preview(reply, Small(), "Why?")
    until(events, Preview("The sky is blue."))
    emit(thought := Text("", (1,), thinking="Hm"))
    emit(text := Text("The", (2,)))
    assert until(events, Preview(" sky is blue.")) == [
        *(thought, Preview("")),
        *(text, Preview(" sky is blue.")),
    ]


def test_a_small_model_that_hangs_delays_nothing_and_leaving_the_loop_cancels_it():
    class Stuck(AbstractContextManager):
        asked, cancelled = threading.Event(), threading.Event()

        def chat(self, *_, **__):
            return self

        def events(self):
            self.asked.set()
            self.cancelled.wait()
            return []

        def cancel(self):
            self.cancelled.set()

        def __exit__(self, *_):
            pass

    reply, emit = piped_reply(Text("a", (1,)), Text("b", (2,)))
    for event in tenuto.preview(reply, Stuck(), "Why?"):
        assert event == Text("a", (1,)) and Stuck.asked.wait(60)
        break
    assert Stuck.cancelled.is_set()
    emit(Done(result_of("ab")))
    assert list(reply) == ["b"]  # the main goes on, and nothing of it was lost


def test_the_small_model_s_failure_is_a_notice_and_the_stream_s_is_its_own():
    class Broken:
        def chat(self, *_, **__):
            return piped_reply(Failed(tenuto.EngineError("It broke.")))[0]

    def pieces():
        told.wait()
        yield "a"
        raise TimeoutError("of the stream")

    told = threading.Event()
    events = tenuto.preview(pieces(), Broken(), "Why?")
    assert next(events) == Notice("The preview has stopped. It broke.")
    told.set()
    assert next(events) == Text("a", ())
    with pytest.raises(TimeoutError, match="of the stream"):
        next(events)


@pytest.mark.parametrize(
    ("state", "seconds_each", "rests"),
    [("running", 0.2, False), ("running", 0.01, True), ("paused", 0.2, True)],
)
def test_it_rests_while_the_main_is_paused_or_fast(state, seconds_each, rests, monkeypatch):
    asked, now = [], 0.0
    monkeypatch.setattr(previewing, "monotonic", lambda: now)
    monkeypatch.setattr(previewing.Guesser, "update", lambda *_, rest: asked.append(rest) or "")
    reply, _ = piped_reply(*[Text(" word", (0,))] * 10, Done(result_of("")), state=state)
    for _ in tenuto.preview(reply, Small(), "Why?"):
        now += seconds_each
    assert asked[-1] == rests


def test_a_resting_model_is_asked_nothing_and_a_long_guess_comes_in_bursts():
    small = Small(["a", *[" a"] * 99])
    guesser = previewing.Guesser(small, (tenuto.Message("user", "Why?"),), None, Guess())
    guesser.update("", rest=True)
    guesser.start()
    guesser.update("a.", rest=True)
    small.tokens = ["a.", *small.tokens[1:]]
    eventually(lambda: guesser.update("", rest=False) == " a" * MAX_SHOWN_TOKENS)
    guesser.stop()
    eventually(no_guesser_is_left)
    assert small.requests == ["a." + " a" * BURST_TOKENS * count for count in range(3)]


@pytest.mark.parametrize(
    ("stream", "small", "caution", "problem"),
    [
        ("text", Small(), 5, "stream must be"),
        ([], "smollm2:135m", 5, "tenuto.load"),
        ([], Small(), -1, "caution must be"),
        ([{"message": "a"}], Small(), 5, "piece of the stream"),
    ],
)
def test_mistakes_are_named(stream, small, caution, problem):
    with pytest.raises(tenuto.SettingsError, match=problem):
        list(tenuto.preview(stream, small, "Why?", caution=caution))


def test_a_reply_s_text_and_progress_pass_over_previews():
    progress = [PromptProgress(9, 0, done, 1.0) for done in (3, 9)]
    events = progress[0], Preview("No"), progress[1], Text("Yes.", (1,)), Preview(" No.")
    for read in (iter, tenuto.Reply.phrases):
        shown = []
        reply, _ = piped_reply(*events, Done(result_of("Yes.")), show=shown.append)
        assert (list(read(reply)), shown) == (["Yes."], progress)


@pytest.mark.real
def test_a_real_model_goes_on_from_within_a_word_or_after_a_space(smollm2):
    question = (tenuto.Message("user", "What is the capital of France?"),)
    with tenuto.load(smollm2, threads=1, context=256) as small:
        for committed in ("The capital of Fra", "The capital of France "):
            guess = Guess()
            guess.commit(committed)
            for token in tokens_of(continuing(small, question, None, guess.begin())):
                guess.add(*token)
            assert (committed + guess.show()).startswith("The capital of France is Paris")
