import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.vocabularies import small_vocabulary
from tenuto.core.errors import ContextOverflowError
from tenuto.core.messages import Message
from tenuto.text.prompt import chat_prompt
from tenuto.text.template import read_template
from tenuto.text.truncation import PromptBudget, recent_turns

SYSTEM = Message("system", "Be brief.")


def chat(lengths):
    """A system message, a turn of each length, and a last question."""
    turns = [(Message("user", str(n)), Message("ai", "a" * size)) for n, size in enumerate(lengths)]
    return (SYSTEM, *(message for turn in turns for message in turn), Message("user", "Last?"))


def size(messages):
    return sum(1 + len(message.content) for message in messages)


def cut(messages, tokens, count=size):
    return recent_turns(messages, PromptBudget(tokens, tokens), count)


def prompt_of(messages, **options):
    return chat_prompt(messages, read_template("chatml"), small_vocabulary(), **options)


@given(lengths=st.lists(st.integers(1, 80), max_size=40), budget=st.integers(1, 400))
def test_only_the_oldest_whole_turns_go_and_only_when_they_must(lengths, budget):
    messages = chat(lengths)
    system, *rest = kept = cut(messages, budget)
    assert system == SYSTEM
    assert rest[0].role == "user"
    assert tuple(rest) == messages[-len(rest) :]
    assert size(kept) <= budget or len(rest) == 1
    assert (kept == messages) == (size(messages) <= budget or not lengths)


def test_most_turns_of_a_long_chat_keep_their_prefix_and_use_the_context():
    lengths = random.Random(0).choices(range(20, 100), k=300)
    messages = chat(lengths)
    kept = [cut(messages[:end], 2000) for end in range(100, len(messages), 2)]
    assert len({turns[1] for turns in kept}) < len(kept) / 6
    assert min(map(size, kept)) > 800


def test_one_huge_old_turn_takes_no_others_with_it():
    messages = chat([5000] + [5] * 20)
    assert cut(messages, 1000) == (SYSTEM, *messages[3:])


def test_the_work_is_bounded_by_the_context_and_not_by_the_conversation():
    messages, counted = chat([10] * 20_000), []
    cut(messages, 4000, lambda kept: counted.append(len(kept)) or size(kept))
    assert sum(counted) < len(messages) / 3


def test_a_late_system_message_outlives_its_turn():
    messages = list(chat([50] * 10))
    messages.insert(3, late := Message("developer", "In French."))
    assert cut(tuple(messages), 100)[:2] == (SYSTEM, late)


CALLED = Message("assistant", "One moment.", {"tool_calls": [{"name": "read"}]})


@pytest.mark.parametrize(
    "unanswered",
    [
        [Message("user", "d" * 500)],
        [Message("document", "d" * 500)],
        [Message("user", "d" * 500), Message("system", "Be kind.")],
        [Message("user", "d" * 500), Message("assistant", "")],
        [Message("user", "Read it."), CALLED, Message("tool", "d" * 500)],
    ],
)
def test_nothing_goes_that_came_after_the_last_answer(unanswered):
    *earlier, question = chat([10])
    assert cut((*earlier, *unanswered, question), 100) == (SYSTEM, *unanswered, question)


def test_nothing_goes_while_a_short_answer_has_room():
    messages = chat([7500, 100])
    length = len(prompt_of(messages, context=9999).tokens)
    assert prompt_of(messages, context=length + 256).messages == messages
    assert prompt_of(messages, context=length + 255).messages == (SYSTEM, *messages[3:])


def test_the_user_is_told_and_the_answer_has_room():
    messages = chat([30] * 20)
    prompt = prompt_of(messages, context=400)
    assert len(prompt.tokens) <= 300
    assert prompt.truncated_messages == len(messages) - len(prompt.messages) > 0
    assert f"oldest {prompt.truncated_messages} messages" in prompt.notices[0]


def test_a_short_answer_needs_less_room():
    messages = chat([30] * 5)
    length = len(prompt_of(messages, context=9999).tokens)
    assert prompt_of(messages, context=length + 5, max_tokens=5).messages == messages
    assert prompt_of(messages, context=length + 5).truncated_messages > 0


@pytest.mark.parametrize(("messages", "truncate"), [(chat([]), True), (chat([9, 9]), False)])
def test_what_cannot_fit_is_an_error_with_both_counts(messages, truncate):
    length = len(prompt_of(messages, context=9999).tokens)
    assert prompt_of(messages, context=length + 1, truncate=truncate).messages == messages
    with pytest.raises(ContextOverflowError, match=f"{length} tokens.* holds {length}"):
        prompt_of(messages, context=length, truncate=truncate)


def test_a_long_tool_loop_keeps_the_request_and_loses_its_oldest_exchanges_in_strides():
    def size(messages):
        return sum(10 + len(message.content) for message in messages)

    opening = (Message("system", "s"), Message("user", "old"), Message("assistant", "done"))
    messages, firsts = (*opening, Message("user", "Fix it")), []
    for n in range(100):
        call = Message("assistant", "", {"tool_calls": [{"function": {"name": str(n)}}]})
        messages += (call, Message("tool", f"{n:20}"), Message("tool", "and"))
        kept = recent_turns(messages, PromptBudget(1100, 1000), size)
        assert size(kept) <= 1100 and kept[-3:] == messages[-3:]
        if n > 20:
            assert [m.content for m in kept[:3]] == ["s", "Fix it", ""] and size(kept) > 500
            firsts.append(kept[3].content)
    assert len(set(firsts)) < 16
