"""What the planner must know of one model: where its weights go, and how large its state is."""

import sys
from dataclasses import dataclass, replace
from typing import Self

from tenuto.core.options import LoadOptions
from tenuto.formats.header import Header
from tenuto.hardware.machine import Machine
from tenuto.hardware.memory import MEMORY_SHARE
from tenuto.memory import sizes
from tenuto.memory.packing import added_by_widening
from tenuto.memory.placement import Layout, Placement, Split, place
from tenuto.memory.state_size import StateSize, estimate_state

_WITHOUT_PRODUCTS = (None, "none", "portable")  # kernel sets that pack no weights


@dataclass(frozen=True)
class Profile:
    """`tenuto plan` estimates it from the header. A load corrects that by a trial run."""

    header: Header
    state: StateSize
    split: Split
    placement: Placement
    exact: bool  # its logits are bit-identical however they are batched
    batches: bool = True  # several conversations can share a step
    encoder_bytes: int = 0  # that are set aside for images
    head: Header | None = None  # the file with its MTP head, which may be its own

    @property
    def set_aside_bytes(self) -> int:
        """For images, and for the head."""
        if not self.head:
            return self.encoder_bytes
        weights_bytes = 0 if self.placement.with_head else self.head.size_bytes
        return self.encoder_bytes + weights_bytes + sizes.scratch_bytes(self.header) // 4

    @property
    def guesses(self) -> bool:
        """Whether `draft="auto"` runs a drafter for it."""
        return self.exact and self.state.rewinds

    @property
    def runs_heads(self) -> bool:
        return not (self.placement.layout or self.placement.mapped)

    def with_head(self, head: Header | None) -> Self:
        is_inside = head is not None and head.paths == self.header.paths
        return replace(self, head=head, placement=replace(self.placement, with_head=is_inside))

    def with_its_kernels(self, options: LoadOptions) -> LoadOptions:
        """Where it has fallen back to llama.cpp's kernels, the options now ask for those."""
        return options if self.placement.instruction_set else replace(options, kernels="stock")

    def untrimmed(self) -> Self:
        """With all cells kept in its sliding-window layers. In a team, tokens are taken back after
        other steps have run, and those may have reused any cell that lies outside a window."""
        return replace(self, state=replace(self.state, trims=False))

    def narrowed(self) -> Self:
        """With its IQ weights left as the file has them, which is slower and takes less memory."""
        if not self.placement.widens:
            return self
        split = _grown(self.split, -added_by_widening(self.split.left_on_cpu(self.header)))
        return replace(self, split=split, placement=replace(self.placement, widens=False))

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
    state = replace(state, trims=state.trims and not split.devices)
    on_cpu, budget = split.left_on_cpu(header), budget_bytes(machine, options)
    mapped, ours = not sizes.weights_fit(on_cpu, budget), options.kernels != "stock"
    kernel_set = (instruction_set or machine.vector or "portable") if ours else None
    cpu, added_bytes = split.shares[None], added_by_widening(on_cpu)
    # Speed is not bought with context: a conversation's state must still fit twice over.
    widened_bytes = cpu.weights_bytes + added_bytes + 2 * (cpu.scratch_bytes + cpu.kv_bytes)
    widens = added_bytes > 0 and kernel_set not in _WITHOUT_PRODUCTS and widened_bytes <= budget
    split = _grown(split, added_bytes if widens else 0)
    placement = Placement(
        kernel_set,
        mapped,
        Layout(split.layers, split.output, split.cpu_experts) if split.devices else None,
        keeps_shared=mapped and sizes.shared_weights_fit(on_cpu, budget),
        widens=widens,
    )
    return Profile(header, state, split, placement, exact=ours and not split.devices)


def _grown(split: Split, added_bytes: int) -> Split:
    cpu = replace(split.shares[None], weights_bytes=split.shares[None].weights_bytes + added_bytes)
    return replace(split, shares={**split.shares, None: cpu})
