"""Divides one memory budget among the models of a team."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tenuto.core.errors import MemoryLimitError, UnsupportedModelError
from tenuto.core.events import Progress, Report, ignore
from tenuto.core.options import LoadOptions
from tenuto.formats.header import Header, read_header
from tenuto.hosting.embedder import embeds
from tenuto.hosting.fingerprint import foreign_drafter, read_fingerprint
from tenuto.hosting.loading import LoadPlan, plan_load, plan_pool
from tenuto.hosting.partners import StoredModel
from tenuto.memory import planner

_LEAST_CONTEXT = 2048  # that a default is halved to, before the models must take turns
_PAGED_SHARE = 0.8  # of the budget, for a model that is larger than all of it


@dataclass(frozen=True, slots=True)
class Seat:
    part: StoredModel
    header: Header
    plan: LoadPlan

    def least_bytes(self, context: int, budget_bytes: int) -> int:
        """For one conversation. Checkpoints and recurrent states take room beside its cells."""
        plan, verdict = self.plan, self.plan.verdict
        if plan.split or plan.placement.mapped:
            return min(plan.memory_bytes, int(_PAGED_SHARE * budget_bytes))
        cells = context + planner.CELL_PADDING
        state_bytes = cells * verdict.cell_bytes + verdict.slot_bytes
        fixed_bytes = self.header.size_bytes + 2 * planner.scratch_bytes(self.header)
        fixed_bytes += plan.attention(self.header).total_bytes(cells)
        return fixed_bytes + state_bytes * (1 if verdict.rewinds else 2)

    def check_drafts_for(self, fingerprint: str) -> None:
        """Before its weights are loaded, or others are unloaded for them."""
        if read_fingerprint(self.header) != fingerprint:
            raise foreign_drafter(self.part.entry.name)


def partner(
    part: StoredModel, context: int, options: LoadOptions, report: Report, parallel: int
) -> Seat:
    """As it would be loaded if it were alone. Partners stay on the CPU."""
    header = read_header(part.entry.path)
    if embeds(header):
        raise UnsupportedModelError(
            f"{part.entry.name} is an embedding model, and writes no text. Choose a chat model."
        )
    options = replace(
        options, context=own_context(header, context), gpu_layers=0, tensor_split=None, rpc=()
    )

    def progress(event: object) -> None:  # the main model has given the notices
        if isinstance(event, Progress):
            report(event)

    return Seat(part, header, plan_load(header, options, progress, parallel))


def together(
    seats: Sequence[Seat], options: LoadOptions, budget_bytes: int, parallel: int
) -> list[Seat] | None:
    """With pools that fit side by side, or None. The first is the main model's. Its context is
    halved if need be, unless the user chose it."""
    context = seats[0].plan.capacity.context
    while not (shared := _share(seats, replace(options, context=context), budget_bytes, parallel)):
        if options.context or context <= _LEAST_CONTEXT:
            return None
        context = max(context // 2, _LEAST_CONTEXT)
    return shared


def _share(
    seats: Sequence[Seat], options: LoadOptions, budget_bytes: int, parallel: int
) -> list[Seat] | None:
    """What is left over goes to equally many cells for each."""
    assert options.context
    contexts = [options.context, *(own_context(s.header, options.context) for s in seats[1:])]
    least = [s.least_bytes(n, budget_bytes) for s, n in zip(seats, contexts, strict=True)]
    costs = [max(seat.plan.verdict.cell_bytes, 1) for seat in seats]
    if (spare_bytes := budget_bytes - sum(least)) < 0:
        return None
    shared = []
    for seat, context, least_bytes, cost in zip(seats, contexts, least, costs, strict=True):
        limit_bytes = least_bytes + spare_bytes * cost // sum(costs)
        own = replace(options, context=context, memory_limit=limit_bytes)
        try:
            plan = plan_pool(seat.header, seat.plan, own, ignore, parallel)
        except MemoryLimitError:
            return None
        shared.append(replace(seat, plan=plan))
    return shared


def own_context(header: Header, context: int) -> int:
    return int(min(context, header.get("context_length") or context))
