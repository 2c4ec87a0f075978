"""Sizes one model's KV pool, in the memory that its weights leave.

A pool that is split over devices has the same cells in every part. A device's part is resident from
the start.
"""

from bisect import bisect_right
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import NamedTuple

from tenuto.core.errors import MemoryLimitError
from tenuto.core.model import Capacity
from tenuto.core.options import MAX_PARALLEL
from tenuto.core.units import format_bytes
from tenuto.hardware.device import Device
from tenuto.memory import sizes
from tenuto.memory.attention import AttentionScratch, attention_scratch
from tenuto.memory.placement import Split
from tenuto.memory.profile import Profile

_CELL_PADDING = 256  # libllama rounds the pool up to this
_MAX_POOL_CELLS = 2**17  # libllama's own records of the cells are resident from the start
_MOST_CELLS = 2**31
_MOST_COPIES_BYTES = 2**30
_PAGED_SHARE = 0.8  # of the budget, for a model that is larger than all of it


class Resources(NamedTuple):
    budget_bytes: int
    threads: int
    parallel: int  # conversations at once, if memory allows
    keeps_copies: bool = False  # of idle conversations


@dataclass(frozen=True, kw_only=True)
class PlannedModel(Profile):
    capacity: Capacity
    attention: AttentionScratch
    reserved_bytes: int  # the most RAM that it takes, once its pool is full

    def least_bytes(self, context: int, budget_bytes: int) -> int:
        """A budget in which it can surely serve one conversation of `context` tokens."""
        if self.split.devices or self.placement.mapped:
            return min(self.reserved_bytes, int(_PAGED_SHARE * budget_bytes))
        cells = context + _CELL_PADDING
        own_bytes = cells * self.state.cell_bytes + self.state.slot_bytes
        fixed_bytes = self.split.shares[None].weights_bytes + 2 * sizes.scratch_bytes(self.header)
        fixed_bytes += self.attention.total_bytes(cells) + self.set_aside_bytes
        return fixed_bytes + own_bytes * (2 if self.state.needs_checkpoints else 1)


def plan_pool(profile: Profile, context: int | None, resources: Resources) -> PlannedModel:
    """Without a `context`, it is the least of the model's own, 8,192 and what fits."""
    capacity = _fit_in_ram(profile, context, resources)
    for device in profile.split.devices:
        capacity = _cut_to_fit(capacity, profile.split, device, fixed_context=context is not None)
    return with_capacity(profile, capacity, resources)


def longest_default(profile: Profile) -> int:
    """A pool that is resident from the start would pay for a long context that nobody uses."""
    if profile.is_lazy and not profile.split.devices:
        return sizes.trained_context(profile.header, sizes.LONGEST_DEFAULT_CONTEXT)
    return sizes.trained_context(profile.header)


def stretched(model: PlannedModel) -> PlannedModel:
    """With as long a default context as its pool happens to hold."""
    capacity = model.capacity
    context = max(capacity.context, min(longest_default(model), capacity.cells))
    same_rope = sizes.has_long_rope(model.header, context) == sizes.has_long_rope(
        model.header, capacity.context
    )
    return replace(model, capacity=replace(capacity, context=context)) if same_rope else model


def with_capacity(profile: Profile, capacity: Capacity, resources: Resources) -> PlannedModel:
    """Adds up what a pool of that size takes, whether or not it fits."""
    header, cpu = profile.split.left_on_cpu(profile.header), profile.split.shares[None]
    attention = _attention(profile, resources.threads)
    pool_bytes = state_bytes(profile, capacity)
    pool_bytes += attention.total_bytes(capacity.cells) + capacity.checkpoint_bytes
    pool_bytes += capacity.copies_bytes + profile.set_aside_bytes
    total_bytes = cpu.weights_bytes + sizes.scratch_bytes(header) + pool_bytes
    reserved_bytes = min(resources.budget_bytes, total_bytes)
    known = {field.name: getattr(profile, field.name) for field in fields(Profile)}
    return PlannedModel(
        **known, capacity=capacity, attention=attention, reserved_bytes=reserved_bytes
    )


def state_bytes(profile: Profile, capacity: Capacity) -> int:
    """Of a full pool, in RAM."""
    cpu = profile.split.shares[None]
    cells = profile.state.cells_held(capacity.cells, capacity.slots)
    return cells * cpu.cell_bytes + capacity.slots * cpu.slot_bytes


def too_full(split: Split, device: Device, needed_bytes: int) -> MemoryLimitError:
    other = "another --tensor-split, " * (len(split.devices) > 1)
    return MemoryLimitError(
        f"{device.name} would need {format_bytes(needed_bytes)} for this model and context, and "
        f"has {format_bytes(device.usable_bytes)} to spare. Choose {other}a smaller --context "
        "or fewer --gpu-layers."
    )


def _attention(profile: Profile, threads: int) -> AttentionScratch:
    ours = bool(profile.placement.instruction_set and profile.split.shares[None].cell_bytes)
    return attention_scratch(profile.header, threads, ours=ours)


def _fit_in_ram(profile: Profile, context: int | None, resources: Resources) -> Capacity:
    header, cpu = profile.split.left_on_cpu(profile.header), profile.split.shares[None]
    budget_bytes, attention = resources.budget_bytes, _attention(profile, resources.threads)
    weights_bytes = cpu.weights_bytes
    if not sizes.weights_fit(header, budget_bytes):  # the file's cached pages get half
        weights_bytes = min(weights_bytes, budget_bytes // 2)
    spare_bytes = budget_bytes - weights_bytes - sizes.scratch_bytes(header) - attention.fixed_bytes
    spare_bytes -= profile.set_aside_bytes
    checkpoint_bytes = max(1, spare_bytes // 8) if profile.state.needs_checkpoints else 0
    spare_bytes -= checkpoint_bytes

    # A pool that is resident from the start gets no more than one conversation needs.
    grows = profile.is_lazy or not (cpu.cell_bytes or cpu.slot_bytes)
    slots = resources.parallel if profile.batches and (grows or not cpu.slot_bytes) else 1
    slots = max(1, min(slots, spare_bytes // 4 // max(cpu.slot_bytes, 1)))

    def cost_bytes(slots: int, cells: int) -> int:
        return state_bytes(profile, Capacity(0, cells, slots)) + cells * attention.cell_bytes

    def room_for(slots: int) -> int:
        pools = range(_CELL_PADDING, _MOST_CELLS, _CELL_PADDING)
        return _CELL_PADDING * bisect_right(pools, spare_bytes, key=partial(cost_bytes, slots))

    # Every conversation has its own windows, so fewer of them may leave room for the context.
    wanted = context or sizes.trained_context(header)
    while profile.state.trims and slots > 1 and room_for(slots) < min(wanted, room_for(1)):
        slots //= 2
    room, longest = room_for(slots), context or longest_default(profile)
    context = context or min(wanted, max(room, sizes.LEAST_CONTEXT))
    if context > room:
        needed_bytes = budget_bytes - spare_bytes + cost_bytes(1, context)
        raise _too_long(context, room, needed_bytes, budget_bytes)
    cells = min(room, slots * max(context, longest), _MAX_POOL_CELLS) if grows else context
    copies_bytes = 0
    if resources.keeps_copies and slots > 1:  # from what the other conversations would have had
        beyond_bytes = spare_bytes - cost_bytes(
            slots, max(context, min(cells, longest)) + _CELL_PADDING
        )
        copies_bytes = max(
            0, min(beyond_bytes // 8, cost_bytes(slots, cells) // 4, _MOST_COPIES_BYTES)
        )
        spare_bytes -= copies_bytes
        cells = min(cells, room_for(slots))
    if not sizes.has_long_rope(header, context):  # libllama goes by the pool's size
        cells = min(cells, sizes.short_rope_tokens(header) or cells)
    return Capacity(
        context,
        max(context, cells),
        slots,
        step_rows=max(slots, Capacity(0, 0).step_rows),
        checkpoint_bytes=checkpoint_bytes,
        window=profile.state.window,
        window_cells=profile.state.window_cells(slots),
        replays=profile.state.replays and profile.exact,
        paged=profile.placement.mapped,
        in_pieces=profile.batches and not checkpoint_bytes and slots < MAX_PARALLEL,
        copies_bytes=copies_bytes,
    )


def _too_long(context: int, room: int, needed_bytes: int, budget_bytes: int) -> MemoryLimitError:
    smaller = f"a context of {room} or less" if room > 0 else "a smaller model"
    return MemoryLimitError(
        f"A context of {context} tokens needs {format_bytes(needed_bytes)} with this model, "
        f"and {format_bytes(budget_bytes)} may be used. Choose {smaller}, or raise --memory-limit."
    )


def _cut_to_fit(capacity: Capacity, split: Split, device: Device, fixed_context: bool) -> Capacity:
    """One conversation gets all it needs. Others get half the rest, to leave room for a model."""
    share, context = split.shares[device.name], capacity.context
    fixed_bytes = share.weights_bytes + share.step_bytes + share.slot_bytes
    room = (device.usable_bytes - fixed_bytes) // share.pool_cell_bytes
    if context > room:
        if fixed_context or room < sizes.LEAST_CONTEXT:
            raise too_full(split, device, fixed_bytes + context * share.pool_cell_bytes)
        context = room - room % _CELL_PADDING

    spare_bytes = (room - context) * share.pool_cell_bytes // 2
    slots = capacity.slots
    if share.slot_bytes:
        slots = min(slots, 1 + spare_bytes // 2 // share.slot_bytes)
    more_cells = (spare_bytes - (slots - 1) * share.slot_bytes) // share.pool_cell_bytes
    cells = min(capacity.cells, context + more_cells - more_cells % _CELL_PADDING)
    return replace(capacity, context=context, cells=cells, slots=slots)
