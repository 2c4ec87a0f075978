"""Which turns stay when a conversation outgrows its context.

Dropping a turn changes every token after the system prompt, so all of them are computed again.
Dropping the least that fits would do so on every turn. Instead the cut moves in strides. Nothing
is remembered between turns: the same cut is found again because it is a round number.
"""

from bisect import bisect_left
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from tenuto.core.messages import Conversation, Message, is_system

_SHORT_ANSWER_TOKENS = 256
_ANSWER_TOKENS = 1024


class PromptBudget(NamedTuple):
    """A prompt of up to `limit` tokens is kept whole. A longer one is cut to `target`."""

    limit: int  # leaves room for a short answer
    target: int  # and this for a whole one


def prompt_budget(context: int, max_tokens: int | None) -> PromptBudget:
    whole = max(1, min(context // 4, max_tokens or _ANSWER_TOKENS))
    return PromptBudget(context - min(whole, _SHORT_ANSWER_TOKENS), context - whole)


def recent_turns(
    messages: Conversation, budget: PromptBudget, count_tokens: Callable[[Conversation], int]
) -> Conversation:
    """The system messages and the newest turns, within `budget` unless the last alone is over.

    If that one is a loop of tool calls, it keeps what the user has said, and its newest exchanges.
    """
    turns = _turn_starts(messages)
    kept = _recent(messages, turns, is_system, budget, count_tokens)
    if len(kept) > sum(map(is_system, messages[: turns[-1]])) + len(messages) - turns[-1]:
        return kept
    pairs = enumerate(pairwise(kept), 1)
    exchanges = [index for index, (a, b) in pairs if (a.role, b.role) == ("tool", "assistant")]
    return _recent(kept, [0, *exchanges], _is_request, budget, count_tokens) if exchanges else kept


def _is_request(message: Message) -> bool:
    return message.role not in ("assistant", "tool")


def _recent(
    messages: Conversation,
    starts: list[int],
    stays: Callable[[Message], bool],
    budget: PromptBudget,
    count_tokens: Callable[[Conversation], int],
) -> Conversation:
    last = len(starts) - 1

    def without(turns: int) -> Conversation:
        return (*filter(stays, messages[: starts[turns]]), *messages[starts[turns] :])

    def fits(turns: int, limit: int) -> bool:
        return count_tokens(without(turns)) <= limit

    def fewest_to_drop(limit: int, low: int, high: int) -> int:
        return bisect_left(range(last), True, low, high, key=lambda turns: fits(turns, limit))

    # In a long conversation, search from the end, so that most of it is never tokenized.
    span = 1 if sum(len(message.content) + 16 for message in messages) > 8 * budget.limit else last
    while span < last and fits(last - span, budget.limit):
        span *= 2
    if span >= last and fits(0, budget.limit):
        return messages
    fewest = fewest_to_drop(budget.target, max(0, last - span), last)
    # At least half of the turns that fit stay, and they fill at least half of the budget.
    most = fewest_to_drop(budget.target // 2, fewest, min(last, (fewest + last) // 2 + 1)) - 1
    return without(_roundest(fewest, max(fewest, most)))


def _turn_starts(messages: Conversation) -> list[int]:
    """A turn ends with an answer, so what is yet to be answered is all in the last."""
    spoken = [index for index, message in enumerate(messages) if not is_system(message)]
    return [0, *(b for a, b in pairwise(spoken) if _ends_turn(messages[a], messages[b]))]


def _ends_turn(message: Message, following: Message) -> bool:
    is_answer = message.can_be_continued and message.content.strip()
    return bool(is_answer) and following.role not in ("assistant", "tool")


def _roundest(low: int, high: int) -> int:
    """The number from `low` to `high` that ends in the most binary zeros."""
    while high > low and high & (high - 1) >= low:
        high &= high - 1
    return high
