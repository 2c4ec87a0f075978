"""How much of the server's memory budget one more model gets. `memory.planner` divides that share.

It gets what one conversation needs, and half of what is free beyond that for more of them. So the
sum never exceeds the budget, however busy all models become, and there is room for a next one.
"""

from dataclasses import dataclass, replace
from functools import partial

from tenuto.core.events import ignore
from tenuto.core.options import LoadOptions
from tenuto.formats.header import Header
from tenuto.hosting.loading import with_partners
from tenuto.hosting.partners import Partners
from tenuto.hosting.prepared import PreparedLoad
from tenuto.memory.planner import Plan
from tenuto.memory.sizes import has_long_rope, weights_fit


@dataclass(frozen=True, slots=True)
class Claim:
    """A load that waits for its share."""

    load: PreparedLoad
    whole: Plan  # if it had the whole budget
    partners: Partners
    usual_context: int  # for a request that names none

    def fits(self, share_bytes: int) -> bool:
        """Whether it would keep its context and its partners, and its weights where they are."""
        if not weights_fit(self.whole.header, share_bytes):
            return False
        plan = self.load.plan(memory_limit=share_bytes)
        return not (plan.refusal or plan.in_turn) and len(plan.partners) == len(self.whole.partners)

    def options(self, room_bytes: int, *, sharing: bool) -> LoadOptions:
        """To load it with, when that much of the budget is free."""
        half = (self.whole.least_bytes + room_bytes) // 2
        leaves_room = sharing and half < room_bytes and self.fits(half)
        return replace(self.load.options, memory_limit=half if leaves_room else room_bytes)


def claim(load: PreparedLoad, context: int | None, partners: Partners) -> Claim:
    """Raises if `context` can never fit. A former host's partners stay, if there is room."""
    if (former := load.former) and (former.partners.writers or former.partners.drafters):
        both = _claim(load, context, partners | former.partners.current())
        if both.fits(both.whole.budget_bytes):
            return both
    return _claim(load, context, partners)


def _claim(load: PreparedLoad, context: int | None, partners: Partners) -> Claim:
    """No room is made for a drafter that nobody has named."""
    load = with_partners(load, replace(partners, auto=False), ignore)
    usual = load.plan().checked()
    context = allowed(usual.header, context, usual.context)
    long_rope = partial(has_long_rope, usual.header)
    if context <= usual.context and long_rope(context) == long_rope(usual.context):
        context = usual.context
    load = replace(load, options=replace(load.options, context=context))
    return Claim(load, load.plan().checked(), partners, usual.context)


def allowed(header: Header, wanted: int | None, usual: int) -> int:
    """As in Ollama, a request gets no longer a context than the model was trained for."""
    return min(wanted, max(header.get("context_length", wanted), usual)) if wanted else usual
