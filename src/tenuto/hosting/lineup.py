"""From a model and its partners to what a host loads."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tenuto.core.errors import MemoryLimitError, TenutoError
from tenuto.core.events import Notice, Report
from tenuto.core.options import LoadOptions
from tenuto.core.units import format_bytes
from tenuto.formats.header import read_header
from tenuto.hosting import seating
from tenuto.hosting.embedder import memory_needed
from tenuto.hosting.fingerprint import read_fingerprint
from tenuto.hosting.loading import memory_budget
from tenuto.hosting.partners import Partners, StoredModel, auto_drafter, distinct
from tenuto.hosting.seating import Seat


@dataclass(frozen=True, slots=True)
class Lineup:
    seats: Sequence[Seat]  # the main model's first
    in_turn: bool = False  # only one at a time is in memory
    auto_drafter: StoredModel | None = None


def line_up(
    main: Seat, partners: Partners, options: LoadOptions, report: Report, parallel: int
) -> Lineup:
    """`main` is planned as if it were alone. The others get its kernels."""
    options = replace(options, kernels=main.plan.kernels)
    budget_bytes = memory_budget(options) - embedder_bytes(partners)

    def joined(seats: Sequence[Seat], *parts: StoredModel) -> list[Seat]:
        context, new = seats[0].plan.capacity.context, distinct(parts, (s.part for s in seats))
        return [*seats, *(seating.partner(p, context, options, report, parallel) for p in new)]

    def with_drafter(seats: Sequence[Seat], part: StoredModel) -> Sequence[Seat] | None:
        """No context is given up for one."""
        with suppress(MemoryLimitError):
            more, context = joined(seats, part), seats[0].plan.capacity.context
            for drafter in more[len(seats) :]:
                drafter.check_drafts_for(read_fingerprint(main.header))
            return seating.together(more, replace(options, context=context), budget_bytes, parallel)
        return None

    seats: Sequence[Seat] = joined([main], *partners.writers)
    if len(seats) > 1:
        if not (shared := seating.together(seats, options, budget_bytes, parallel)):
            report(_warning_of_turns(seats, budget_bytes))
            return Lineup(seats, in_turn=True)
        seats = shared
        if (context := seats[0].plan.capacity.context) < main.plan.capacity.context:
            report(Notice(f"Memory allows this team a context of only {context} tokens."))
    for part in partners.drafters:
        if not (more := with_drafter(seats, part)):
            way_out = "Choose a smaller --context, or raise --memory-limit."
            report(Notice(f"There is no room for {part.entry.name} to make drafts. {way_out}"))
        seats = more or seats
    if (
        partners.auto
        and main.plan.exact
        and main.plan.rewinds
        and (found := auto_drafter(main.header))
    ):
        with suppress(TenutoError):  # nobody asked for it
            if more := with_drafter(seats, found):
                return Lineup(more, auto_drafter=found)
    return Lineup(seats)


def embedder_bytes(partners: Partners) -> int:
    entry = partners.embedder and partners.embedder.entry
    return memory_needed(entry, read_header(entry.path)) if entry else 0


def _warning_of_turns(seats: Sequence[Seat], budget_bytes: int) -> Notice:
    sizes = [seat.header.size_bytes for seat in seats]
    return Notice(
        f"This team does not fit in the {format_bytes(budget_bytes)} that may be used, so its "
        "models are loaded in turn, and none makes drafts. Each change of writer reads up to "
        f"{format_bytes(max(sizes))} again, which is slow. Choose smaller models or a smaller "
        "--context, or raise --memory-limit."
    )
