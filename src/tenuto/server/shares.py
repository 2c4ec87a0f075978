"""How much of the server's memory budget one more model gets, and which others give that up.

It gets what one conversation needs, and half of what is free beyond that for more of them. So the
sum never exceeds the budget, however busy all models become, and there is room for a next one.
`memory.planner` then divides that share.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from tenuto.core.events import ignore
from tenuto.core.options import LoadOptions
from tenuto.formats.header import Header
from tenuto.hosting.host import Host
from tenuto.hosting.loading import with_partners
from tenuto.hosting.partners import Partners
from tenuto.hosting.prepared import PreparedLoad
from tenuto.memory.planner import Plan
from tenuto.memory.sizes import DEFAULT_CONTEXT, has_long_rope, weights_fit

_Model = TypeVar("_Model")


@dataclass(frozen=True, slots=True)
class PendingLoad:
    """A load that waits to be told how much memory it may take."""

    load: PreparedLoad
    whole: Plan  # if it had the whole budget
    partners: Partners
    usual_context: int  # for a request that names none

    def fits(self, share_bytes: int) -> bool:
        """Whether it would keep its context and its partners, and its weights where they are."""
        if not weights_fit(self.whole.header, share_bytes):
            return False
        plan = self.load.plan(memory_limit=share_bytes)
        is_cut = plan.refusal or plan.in_turn or plan.context < self.whole.least_context
        return not is_cut and len(plan.partners) == len(self.whole.partners)

    def options(self, room_bytes: int, *, sharing: bool) -> LoadOptions:
        """The options to load it with, when `room_bytes` of the budget are free."""
        half = (self.whole.least_bytes + room_bytes) // 2
        leaves_room = sharing and half < room_bytes and self.fits(half)
        if leaves_room and self.load.plan(memory_limit=half).context == self.whole.context:
            return replace(self.load.options, memory_limit=half)
        return replace(self.load.options, memory_limit=room_bytes)


def pending_load(load: PreparedLoad, context: int | None, partners: Partners) -> PendingLoad:
    """Raises if `context` can never fit. A former host's partners stay, if there is room."""
    if (former := load.former) and (former.partners.writers or former.partners.drafters):
        both = _planned(load, context, partners | former.partners.current())
        if both.fits(both.whole.budget_bytes):
            return both
    return _planned(load, context, partners)


def _planned(load: PreparedLoad, context: int | None, partners: Partners) -> PendingLoad:
    """No room is made for a drafter that nobody has named."""
    load = with_partners(load, replace(partners, auto=False), ignore)
    usual = load.plan().checked()
    context = allowed(usual.header, context, usual.least_context)
    long_rope = partial(has_long_rope, usual.header)
    if context > usual.least_context or long_rope(context) != long_rope(usual.context):
        load = replace(load, options=replace(load.options, context=context))
    return PendingLoad(load, load.plan().checked(), partners, usual.context)


def default_context(host: Host, usual: int) -> int:
    """Beside other models, a long default is what the pool holds. A request can ask for more."""
    shorter = (min(usual, host.plan.main.capacity.cells), min(usual, host.plan.context))
    return next((n for n in shorter if n >= DEFAULT_CONTEXT and host.holds(n)), usual)


def allowed(header: Header, wanted: int | None, usual: int) -> int:
    """As in Ollama, a request gets no longer a context than the model was trained for."""
    return min(wanted, max(header.get("context_length", wanted), usual)) if wanted else usual


class Holding(NamedTuple):
    held_bytes: int
    least_bytes: int  # that it can be shrunk to, and still serve one conversation
    busy: bool  # whoever takes from it has to wait for its answers


class Cut(NamedTuple, Generic[_Model]):
    model: _Model
    kept_bytes: int  # 0: it is unloaded


def next_cut(
    holdings: Mapping[_Model, Holding], budget_bytes: int, fits: Callable[[int], bool]
) -> Cut[_Model] | None:
    """The next model to shrink or unload so that `fits` accepts the free bytes, or None.

    `holdings` are in the order in which models should go. Idle ones come before busy ones, and
    among each, pools shrink before any model is unloaded. No cut is made that is not needed.
    """

    def suffice(cuts: Sequence[Cut[_Model]]) -> bool:
        kept = {model: holding.held_bytes for model, holding in holdings.items()} | dict(cuts)
        return fits(budget_bytes - sum(kept.values()))

    every = _mildest_first(holdings)
    count = next((n for n in range(len(every)) if suffice(every[:n])), len(every))
    cuts = every[:count]
    for cut in reversed(cuts.copy()):
        if suffice(others := [other for other in cuts if other != cut]):
            cuts = others
    return Cut(cuts[0].model, dict(cuts)[cuts[0].model]) if cuts else None


def _mildest_first(holdings: Mapping[_Model, Holding]) -> list[Cut[_Model]]:
    cuts = []
    for busy in (False, True):
        alike = {model: holding for model, holding in holdings.items() if holding.busy == busy}
        for share in (0.5, 0.25, 0):  # of what it holds beyond the least
            cuts += [
                Cut(model, least + int(share * (held - least)))
                for model, (held, least, _) in alike.items()
                if held > least
            ]
        cuts += [Cut(model, 0) for model in alike]
    return cuts
