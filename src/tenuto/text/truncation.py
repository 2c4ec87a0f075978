"""Which turns stay when a conversation outgrows its context.

Dropping a turn changes every token after the system prompt, so all of them are computed again.
Dropping the least that fits would do so on every turn. Instead the cut moves in strides. Nothing
is remembered between turns: the same cut is found again because it is a round number.
"""

from bisect import bisect_left
from collections.abc import Callable

from tenuto.text.merging import Conversation, is_system

_ANSWER_TOKENS = 1024


def prompt_budget(context: int, max_tokens: int | None) -> int:
    """How long a prompt may grow before old turns go to leave room for the answer."""
    return context - max(1, min(context // 4, max_tokens or _ANSWER_TOKENS))


def recent_turns(
    messages: Conversation, budget: int, count_tokens: Callable[[Conversation], int]
) -> Conversation:
    """The system messages and the newest turns, within `budget` unless the last alone is over."""
    starts = _turn_starts(messages)
    last = len(starts) - 1

    def without(turns: int) -> Conversation:
        return (*filter(is_system, messages[: starts[turns]]), *messages[starts[turns] :])

    def fits(turns: int, limit: int = budget) -> bool:
        return count_tokens(without(turns)) <= limit

    def fewest_to_drop(limit: int, low: int, high: int) -> int:
        return bisect_left(range(last), True, low, high, key=lambda turns: fits(turns, limit))

    # In a long conversation, search from the end, so that most of it is never tokenized.
    span = 1 if sum(len(message.content) + 16 for message in messages) > 8 * budget else last
    while span < last and fits(last - span):
        span *= 2
    if span >= last and fits(0):
        return messages
    fewest = fewest_to_drop(budget, max(0, last - span), last)
    # At least half of the turns that fit stay, and they fill at least half of the budget.
    most = fewest_to_drop(budget // 2, fewest, min(last, (fewest + last) // 2 + 1)) - 1
    return without(_roundest(fewest, max(fewest, most)))


def _turn_starts(messages: Conversation) -> list[int]:
    """A turn is a user's message and all that follows it, up to the user's next."""
    spoken = [index for index, message in enumerate(messages) if not is_system(message)]
    return [0, *(index for index in spoken[1:] if messages[index].role == "user")]


def _roundest(low: int, high: int) -> int:
    """The number from `low` to `high` that ends in the most binary zeros."""
    while high > low and high & (high - 1) >= low:
        high &= high - 1
    return high
