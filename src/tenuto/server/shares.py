"""How much of the server's memory one more model gets.

It gets what one conversation needs, and half of what is free beyond that for more of them. So the
sum never exceeds the budget, however busy all models become, and there is room for a next one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from tenuto.core.errors import MemoryLimitError
from tenuto.core.events import ignore
from tenuto.core.options import Limits, LoadOptions
from tenuto.formats.header import Header
from tenuto.hosting import seating
from tenuto.hosting.host import Host
from tenuto.hosting.lineup import embedder_bytes, line_up
from tenuto.hosting.loading import memory_budget, plan_load, plan_pool
from tenuto.hosting.partners import Partners, StoredModel
from tenuto.hosting.seating import Seat
from tenuto.memory import planner
from tenuto.store import ModelEntry


@dataclass(frozen=True, slots=True)
class Wish:
    """A model and its partners as they would be loaded if they had the whole budget."""

    partners: Partners
    usual_context: int
    _seats: Sequence[Seat]  # the model's own first
    _options: LoadOptions
    _parallel: int

    def fits(self, share_bytes: int) -> bool:
        """Whether it would keep its context, and its weights where they are."""
        main, options = self._seats[0], self._within(share_bytes)
        if len(self._seats) > 1:
            share_bytes -= embedder_bytes(self.partners)
            return bool(seating.together(self._seats, options, share_bytes, self._parallel))
        if not planner.weights_fit(main.header, share_bytes):
            return False
        try:
            plan_pool(main.header, main.plan, options, ignore, self._parallel)
        except MemoryLimitError:
            return False
        return True

    def options(self, room_bytes: int, *, sharing: bool) -> LoadOptions:
        main, *partners = self._seats
        alone = plan_pool(main.header, main.plan, self._options, ignore, 1)
        least_bytes = alone.memory_bytes + sum(
            seat.least_bytes(seat.plan.capacity.context, room_bytes) for seat in partners
        )
        half = (least_bytes + room_bytes) // 2
        return self._within(
            half if sharing and half < room_bytes and self.fits(half) else room_bytes
        )

    def _within(self, share_bytes: int) -> LoadOptions:
        return replace(self._options, memory_limit=share_bytes)


def wish(
    entry: ModelEntry,
    header: Header,
    options: LoadOptions,
    limits: Limits,
    context: int | None,
    partners: Partners,
    former: Host | None,
) -> Wish:
    """Raises if `context` can never fit. The `former` host's partners stay, if there is room."""
    plan = former.plan if former else plan_load(header, options, ignore, limits.parallel)
    main = Seat(StoredModel.of(entry), header, plan)
    if former and (former.partners.writers or former.partners.drafters):
        both = _wish(main, options, limits.parallel, context, partners | former.partners.current())
        if both.fits(memory_budget(options)):
            return both
    return _wish(main, options, limits.parallel, context, partners)


def _wish(
    main: Seat, options: LoadOptions, parallel: int, context: int | None, partners: Partners
) -> Wish:
    def seats(options: LoadOptions) -> Sequence[Seat]:
        """No room is made for a drafter that nobody has named."""
        alone = replace(main, plan=plan_pool(main.header, main.plan, options, ignore, parallel))
        return line_up(alone, replace(partners, auto=False), options, ignore, parallel).seats

    header, usual = main.header, seats(options)[0].plan.capacity.context
    context, long_rope = allowed(header, context, usual), partial(planner.has_long_rope, header)
    if context <= usual and long_rope(context) == long_rope(usual):
        context = usual
    options = replace(options, context=context)
    return Wish(partners, usual, seats(options), options, parallel)


def allowed(header: Header, wanted: int | None, usual: int) -> int:
    """As in Ollama, a request gets no longer a context than the model was trained for."""
    return min(wanted, max(header.get("context_length", wanted), usual)) if wanted else usual
