"""Decides who goes first, who holds KV cells, and who gets the next step's tokens. Integers only.

There are no phases: a prompt is merely work that misses many tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

_COLUMNS = 4  # that the kernels take at once
HEADROOM_CELLS = 64  # free for each holder when one more is let in, or it would be out again soon
PATIENCE_STEPS = 512  # of waiting, after which nobody who came later has a better priority


class Demand(NamedTuple):
    cells: int  # for its whole context, less those that it shares with earlier demands
    holding: bool  # has cells already


class Work(NamedTuple):
    missing: int  # tokens still to compute
    rows: int  # the last of those, which yield logits and so must share a step


def precedence(claims: Sequence[tuple[int, int]]) -> list[int]:
    """Orders claims of (priority, steps waited), given oldest first: lowest first, then by age."""
    best = min((priority for priority, _ in claims), default=0)
    levels = [best if waited >= PATIENCE_STEPS else priority for priority, waited in claims]
    return sorted(range(len(claims)), key=levels.__getitem__)


def admit(demands: Sequence[Demand], cells: int, slots: int) -> int:
    """How many of `demands`, from the first, may hold cells. The first always may.

    Nobody overtakes, so a long prompt cannot be starved by short ones.
    """
    for index, demand in enumerate(demands):
        cells -= demand.cells
        needed = 0 if demand.holding else HEADROOM_CELLS * (index + 1)
        if index and (index >= slots or cells < needed):
            return index
    return len(demands)


def allot(work: Sequence[Work], tokens: int, rows: int) -> list[int]:
    """The tokens for each in one step. Those who are streaming go first, then the prompts in
    order, except that one much shorter than the first may have half of what is left."""
    grants = [0] * len(work)

    def grant(index: int, most: int) -> None:
        nonlocal tokens, rows
        missing, wanted_rows = work[index]
        if missing <= most and wanted_rows <= rows:
            grants[index], rows = missing, rows - wanted_rows
        else:
            grants[index] = min(most, missing - wanted_rows)
        tokens -= grants[index]

    prompts = [index for index, item in enumerate(work) if item.missing > item.rows]
    for index, item in enumerate(work):
        if item.missing == item.rows:
            grant(index, tokens)
    shortest = min(prompts, key=lambda index: work[index].missing, default=None)
    if shortest is not None and 2 * work[shortest].missing <= work[prompts[0]].missing > tokens:
        prompts.remove(shortest)
        grant(shortest, tokens // 2)
    for index in prompts:
        grant(index, tokens)
    return grants


def step_tokens(ns_per_token: int, budget_ms: int, streams: int, limit: int) -> int:
    """How many tokens fit in a step of about `budget_ms`, beside one for each stream.

    Never so few that reading the weights dominates, and a first step is short to learn the speed.
    """
    affordable = budget_ms * 1_000_000 // ns_per_token if ns_per_token else 0
    return min(limit, max(affordable - affordable % _COLUMNS, streams + 8))
