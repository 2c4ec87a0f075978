"""Decides who holds KV cells, and how many tokens each gets in the next step. Integers only.

There are no phases: a prompt is merely a demand that misses many tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

HEADROOM_CELLS = 64  # free for each holder when one more is let in, or it would be out again soon


class Demand(NamedTuple):
    length: int  # of its whole context
    holding: bool  # has cells already


class Work(NamedTuple):
    missing: int  # tokens still to compute
    rows: int  # the last of those, which yield logits and so must share a step


def admit(demands: Sequence[Demand], cells: int, slots: int) -> int:
    """How many of `demands`, from the first, may hold cells. The first always may.

    Nobody overtakes, so a long prompt cannot be starved by short ones.
    """
    for index, demand in enumerate(demands):
        cells -= demand.length
        needed = 0 if demand.holding else HEADROOM_CELLS * (index + 1)
        if index and (index >= slots or cells < needed):
            return index
    return len(demands)


def allot(work: Sequence[Work], tokens: int, rows: int) -> list[int]:
    """The tokens for each in one step. Those who are streaming go first, then the rest in order."""
    grants = [0] * len(work)
    for index in sorted(range(len(work)), key=lambda i: work[i].missing > work[i].rows):
        missing, wanted_rows = work[index]
        if missing <= tokens and wanted_rows <= rows:
            grants[index], rows = missing, rows - wanted_rows
        else:
            grants[index] = min(tokens, missing - wanted_rows)
        tokens -= grants[index]
    return grants


def step_tokens(ns_per_token: int, budget_ms: int, streams: int, limit: int) -> int:
    """How many tokens fit in a step of about `budget_ms`, beside one for each stream.

    Never so few that reading the weights dominates, and a first step is short to learn the speed.
    """
    affordable = budget_ms * 1_000_000 // ns_per_token if ns_per_token else 0
    return min(limit, max(affordable, streams + 16))
