"""Sizes the KV pool of a model that is split. Every part of the pool has the same cells, and a
device's part is resident from the start."""

from dataclasses import replace

from tenuto.core.errors import MemoryLimitError
from tenuto.core.model import Capacity
from tenuto.core.units import format_bytes
from tenuto.formats.header import Header
from tenuto.hardware.device import Device
from tenuto.memory import planner
from tenuto.memory.placement import Split
from tenuto.memory.planner import CELL_PADDING, LEAST_CONTEXT, Footprint


def plan_pool(
    header: Header,
    split: Split,
    footprint: Footprint,
    context: int | None,
    budget_bytes: int,
    parallel: int,
) -> tuple[Capacity, int]:
    """As `planner.plan_capacity`, with the most RAM that the model then takes on this machine."""
    cpu = split.shares[None]
    header = split.left_on_cpu(header)
    lazy = footprint.lazy or not (cpu.cell_bytes or cpu.slot_bytes)
    footprint = replace(footprint, cell_bytes=cpu.cell_bytes, slot_bytes=cpu.slot_bytes, lazy=lazy)
    capacity = planner.plan_capacity(header, footprint, context, budget_bytes, parallel)
    for device in split.devices:
        capacity = _cut_to_fit(capacity, split, device, fixed_context=context is not None)
    return capacity, planner.most_bytes(header, footprint, capacity, budget_bytes)


def too_full(split: Split, device: Device, needed_bytes: int) -> MemoryLimitError:
    other = "another --tensor-split, " * (len(split.devices) > 1)
    return MemoryLimitError(
        f"{device.name} would need {format_bytes(needed_bytes)} for this model and context, and "
        f"has {format_bytes(device.usable_bytes)} to spare. Choose {other}a smaller --context "
        "or fewer --gpu-layers."
    )


def _cut_to_fit(capacity: Capacity, split: Split, device: Device, fixed_context: bool) -> Capacity:
    """One conversation gets all it needs. Others get half the rest, to leave room for a model."""
    share, context = split.shares[device.name], capacity.context
    fixed_bytes = share.weights_bytes + share.step_bytes + share.slot_bytes
    room = (device.usable_bytes - fixed_bytes) // share.pool_cell_bytes
    if context > room:
        if fixed_context or room < LEAST_CONTEXT:
            raise too_full(split, device, fixed_bytes + context * share.pool_cell_bytes)
        context = room - room % CELL_PADDING

    spare_bytes = (room - context) * share.pool_cell_bytes // 2
    slots = capacity.slots
    if share.slot_bytes:
        slots = min(slots, 1 + spare_bytes // 2 // share.slot_bytes)
    more_cells = (spare_bytes - (slots - 1) * share.slot_bytes) // share.pool_cell_bytes
    cells = min(capacity.cells, context + more_cells - more_cells % CELL_PADDING)
    return replace(capacity, context=context, cells=cells, slots=slots)
