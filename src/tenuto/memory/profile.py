"""What the planner must know of one model: where its weights go, and how large its state is."""

import sys
from dataclasses import dataclass

from tenuto.core.options import LoadOptions
from tenuto.formats.header import Header
from tenuto.hardware.machine import Machine
from tenuto.hardware.memory import MEMORY_SHARE
from tenuto.memory import sizes
from tenuto.memory.placement import Layout, Placement, Split, place
from tenuto.memory.state_size import StateSize, estimate_state


@dataclass(frozen=True)
class Profile:
    """`tenuto plan` estimates it from the header. A load corrects that by a trial run."""

    header: Header
    state: StateSize
    split: Split
    placement: Placement
    exact: bool  # its logits are bit-identical however they are batched
    batches: bool = True  # several conversations can share a step

    @property
    def is_lazy(self) -> bool:
        """Whether its KV pool takes memory only as it fills. Our kernels' buffers do, on Linux."""
        return bool(self.placement.instruction_set) and sys.platform == "linux"


def budget_bytes(machine: Machine, options: LoadOptions) -> int:
    """The RAM that a load may use."""
    return options.memory_limit_bytes or int(MEMORY_SHARE * machine.memory.available_bytes)


def estimate(
    header: Header,
    machine: Machine,
    options: LoadOptions,
    instruction_set: str | None = None,
    state: StateSize | None = None,
) -> Profile:
    """Places the weights. The last two arguments are for a caller who knows better than `machine`
    and `header` say."""
    state = state or estimate_state(header, options.cache_type)
    context = options.context or sizes.trained_context(header)
    split = place(header, machine.devices, options, state.cell_bytes, context, state.slot_bytes)
    on_cpu, budget = split.left_on_cpu(header), budget_bytes(machine, options)
    mapped, ours = not sizes.weights_fit(on_cpu, budget), options.kernels != "stock"
    placement = Placement(
        (instruction_set or machine.vector or "portable") if ours else None,
        mapped,
        Layout(split.layers, split.output, split.cpu_experts) if split.devices else None,
        keeps_shared=mapped and sizes.shared_weights_fit(on_cpu, budget),
    )
    return Profile(header, state, split, placement, exact=ours and not split.devices)
