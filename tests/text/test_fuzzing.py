"""Whatever a model writes, and however it arrives."""

import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.answers import TOOLS, events, summed
from support.dialects import markers_of
from tenuto.core.sequence import Thinking
from tenuto.text.answer import PartialMatcher
from tenuto.text.dialects import DIALECTS, Call
from tenuto.text.phrases import Splitter

START, END, STOP = "<think>", "</think>", "END"
THINKING = [None, Thinking(START, END, False), Thinking(START, END, True)]
TAGS = sorted(
    {tag for one in DIALECTS.values() for tag in (*one.openers_for(TOOLS), *markers_of(one))}
)
WORDS = [*TAGS, START, END, STOP, "</parameter>", "\\ud800", "NaN", *' \n\xa0{}[]<>":,\\é🎉']
VALUES = st.sampled_from([*WORDS, 7, None, 1e300, [], [True, {"b": "</tool_call>}"}]])
CALLS = st.builds(Call, st.sampled_from("ffggh"), st.dictionaries(st.sampled_from("anx"), VALUES))
HALF = settings(max_examples=settings.default.max_examples // 2)


@st.composite
def damaged(draw, texts):
    data = draw(texts).encode()
    at = draw(st.integers(0, len(data)))
    patch = draw(st.sampled_from(WORDS).map(str.encode) | st.binary(max_size=2))
    return data[:at] + patch + data[at + draw(st.sampled_from([0, 1, 9, 999])) :]


def answers(dialect):
    calls = st.lists(CALLS, min_size=1, max_size=2).map(dialect.write)
    parts = calls.map(str.encode) | damaged(calls) | st.sampled_from(WORDS).map(str.encode)
    return st.lists(parts, max_size=6).map(b"".join)


def cut(data, places):
    places = sorted(places)
    return [data[start:end] for start, end in zip([0, *places], [*places, None], strict=True)]


def by_definition(text, dialect, thinking, parallel):
    """The thinking, the content and the calls of a whole text, with no care for white space."""
    text, thought, content, found = text.partition(STOP)[0], "", "", []
    if thinking and (thinking.begun or text.lstrip().startswith(START)):
        thought, _, text = (text if thinking.begun else text.partition(START)[2]).partition(END)
    while text:
        calls = []
        if text.startswith(dialect.openers_for(TOOLS)) and (
            dialect.follows_prose or not content.strip()
        ):
            with suppress(ValueError):
                calls, length = dialect.read(text, TOOLS)
        if not calls or any(call.name not in TOOLS for call in calls):
            content, text = content + text[0], text[1:]
        elif parallel:
            found, text = found + calls, text[length:]
        else:
            return thought, content, calls[:1]
    return thought, content, found


@pytest.mark.parametrize("name", DIALECTS)
@HALF
@given(data=st.data(), thinking=st.sampled_from(THINKING), parallel=st.booleans())
def test_any_answer_is_divided_by_the_definition_for_any_split(name, data, thinking, parallel):
    opening = data.draw(st.sampled_from(["", f" {START} a\n{END}\n", f"a {END}"]))
    answer = opening.encode() + data.draw(answers(DIALECTS[name]))
    shape = {"dialect": name, "thinking": thinking, "parallel": parallel, "stop": (STOP,)}
    thought, content, calls = whole = summed([answer], **shape)
    expected = by_definition(answer.decode(errors="replace"), DIALECTS[name], thinking, parallel)
    assert (thought, calls) == (expected[0].strip(), expected[2])
    assert "".join(content.split()) == "".join(expected[1].split())
    assert content == expected[1] or calls or thinking
    for places in (data.draw(st.lists(st.integers(0, len(answer)))), range(len(answer))):
        assert summed(cut(answer, places), **shape) == whole


PROSE = st.sampled_from(
    [*"aB1 .,:!?\n\"')*。，好🎉²٣", "Dr", "Fig", "e.g", "iv", "://", ")" * 300, " " * 300]  # noqa: RUF001
)


@given(st.lists(PROSE | st.text(max_size=3)), st.sampled_from(["phrase", "sentence"]))
def test_the_phrases_are_the_text_however_it_arrives(chunks, unit):
    whole, gradual = Splitter(unit), Splitter(unit)
    pieces = [piece for chunk in chunks for piece in gradual.feed(chunk)]
    assert pieces == whole.feed("".join(chunks))
    assert all(any(map(str.isalnum, piece)) for piece in pieces)
    assert "".join(pieces) + gradual.flush() == "".join(chunks)


@pytest.fixture
def work(monkeypatch):
    """The length of each text that the parser has read as a call, or searched."""
    lengths = []

    def count(owner, name):
        def counted(self, text, *rest):
            lengths.append(len(text))
            return method(self, text, *rest)

        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, counted)

    count(PartialMatcher, "start_in")
    for kind in set(map(type, DIALECTS.values())):
        count(kind, "read")
    return lengths


def long_answers(dialect, count):
    call = dialect.write([Call("f", {"a": "<b>{}</b></tool_call>" * count})])
    return {
        "call": call,
        "false starts": call[: call.index("<b>")] * count,
        "white space": "a" + " \n" * 10 * count + "b",
    }


@pytest.mark.parametrize("kind", ["call", "false starts", "white space"])
@pytest.mark.parametrize("name", DIALECTS)
def test_a_long_answer_is_read_a_bounded_number_of_times(name, kind, work):
    text = long_answers(DIALECTS[name], 400)[kind]
    pieces = re.findall(b".{1,8}", text.encode(), re.DOTALL)
    _, content, calls = summed(pieces, dialect=name)
    assert (content, len(calls)) == (("", 1) if kind == "call" else (text, 0))
    assert summed(pieces, thinking=THINKING[2])[0] == text.strip()
    assert sum(work) < 100 * len(text)


def test_a_long_call_is_hardly_late():
    call = long_answers(DIALECTS["hermes"], 400)["call"]
    found = events([letter.encode() for letter in call + "." * 200], dialect="hermes")
    (at,) = (at for at, event in enumerate(found, 1) if event.tool_calls)
    assert len(call) <= at <= 1.02 * len(call)
