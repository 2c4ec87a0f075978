"""How much of the server's memory one more model gets.

It gets what one conversation needs, and half of what is free beyond that for more of them. So the
sum never exceeds the budget, however busy all models become, and there is room for a next one.
"""

from dataclasses import dataclass, replace
from functools import partial

from tenuto.errors import MemoryLimitError
from tenuto.events import ignore
from tenuto.hardware import planner
from tenuto.header import Header
from tenuto.loading import LoadPlan, plan_load, plan_pool
from tenuto.options import Limits, LoadOptions


@dataclass(frozen=True, slots=True)
class Wish:
    """A model as it would be loaded if it had the whole budget."""

    header: Header
    plan: LoadPlan
    usual_context: int
    _options: LoadOptions
    _parallel: int

    def fits(self, share_bytes: int) -> bool:
        """Whether it would keep its context, and its weights where they are."""
        if not planner.weights_fit(self.header, share_bytes):
            return False
        try:
            plan_pool(self.header, self.plan, self._within(share_bytes), ignore, self._parallel)
        except MemoryLimitError:
            return False
        return True

    def options(self, room_bytes: int, *, sharing: bool) -> LoadOptions:
        least_bytes = plan_pool(self.header, self.plan, self._options, ignore, 1).memory_bytes
        half = (least_bytes + room_bytes) // 2
        return self._within(
            half if sharing and half < room_bytes and self.fits(half) else room_bytes
        )

    def _within(self, share_bytes: int) -> LoadOptions:
        return replace(self._options, memory_limit=share_bytes)


def wish(
    header: Header, options: LoadOptions, limits: Limits, context: int | None, plan: LoadPlan | None
) -> Wish:
    """`plan` is that of the weights, if they are loaded. Raises if `context` can never fit."""
    plan = plan or plan_load(header, options, ignore, limits.parallel)
    usual = plan_pool(header, plan, options, ignore, limits.parallel).capacity.context
    context, long_rope = allowed(header, context, usual), partial(planner.has_long_rope, header)
    if context <= usual and long_rope(context) == long_rope(usual):
        context = usual
    options = replace(options, context=context)
    plan = plan_pool(header, plan, options, ignore, limits.parallel)
    return Wish(header, plan, usual, options, limits.parallel)


def allowed(header: Header, wanted: int | None, usual: int) -> int:
    """As in Ollama, a request gets no longer a context than the model was trained for."""
    return min(wanted, max(header.get("context_length", wanted), usual)) if wanted else usual
