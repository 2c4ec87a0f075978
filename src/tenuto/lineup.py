"""From a model and its cast to what a host loads."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tenuto import seating
from tenuto.cast import Cast, distinct, understudy
from tenuto.embedder import memory_needed
from tenuto.errors import MemoryLimitError, TenutoError
from tenuto.events import Notice, Report
from tenuto.header import read_header
from tenuto.loading import memory_budget
from tenuto.options import LoadOptions
from tenuto.seating import Seat
from tenuto.store import ModelEntry
from tenuto.units import format_bytes


@dataclass(frozen=True, slots=True)
class Lineup:
    seats: Sequence[Seat]  # the main model's first
    in_turn: bool = False  # only one at a time is in memory
    understudy: ModelEntry | None = None


def line_up(main: Seat, cast: Cast, options: LoadOptions, report: Report, parallel: int) -> Lineup:
    """`main` is planned as if it were alone."""
    budget_bytes = memory_budget(options) - embedder_bytes(cast)

    def joined(seats: Sequence[Seat], *entries: ModelEntry) -> list[Seat]:
        context, new = seats[0].plan.capacity.context, distinct(entries, (s.entry for s in seats))
        return [*seats, *(seating.partner(e, context, options, report, parallel) for e in new)]

    def with_drafter(seats: Sequence[Seat], entry: ModelEntry) -> Sequence[Seat] | None:
        """No context is given up for one."""
        with suppress(MemoryLimitError):
            fixed = replace(options, context=seats[0].plan.capacity.context)
            return seating.together(joined(seats, entry), fixed, budget_bytes, parallel)
        return None

    seats: Sequence[Seat] = joined([main], *cast.writers)
    if len(seats) > 1:
        if not (shared := seating.together(seats, options, budget_bytes, parallel)):
            report(_warning_of_turns(seats, budget_bytes))
            return Lineup(seats, in_turn=True)
        seats = shared
        if (context := seats[0].plan.capacity.context) < main.plan.capacity.context:
            report(Notice(f"Memory allows this team a context of only {context} tokens."))
    for entry in cast.drafters:
        if not (more := with_drafter(seats, entry)):
            way_out = "Choose a smaller --context, or raise --memory-limit."
            report(Notice(f"There is no room for {entry.name}, so it makes no drafts. {way_out}"))
        seats = more or seats
    if cast.auto and main.plan.exact and main.plan.rewinds and (found := understudy(main.header)):
        with suppress(TenutoError):  # nobody asked for it
            if more := with_drafter(seats, found):
                return Lineup(more, understudy=found)
    return Lineup(seats)


def embedder_bytes(cast: Cast) -> int:
    return memory_needed(cast.embedder, read_header(cast.embedder.path)) if cast.embedder else 0


def _warning_of_turns(seats: Sequence[Seat], budget_bytes: int) -> Notice:
    sizes = [seat.header.size_bytes for seat in seats]
    return Notice(
        f"This team does not fit in the {format_bytes(budget_bytes)} that may be used, so its "
        f"models are loaded in turn. Each change of writer reads up to {format_bytes(max(sizes))} "
        "again, which is slow. Choose smaller models or a smaller --context, or raise "
        "--memory-limit."
    )
