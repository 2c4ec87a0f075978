"""One model on one machine, divided by the planners that a load uses, with no trial run."""

from dataclasses import dataclass, replace

from tenuto.core.errors import MemoryLimitError
from tenuto.core.model import Capacity
from tenuto.core.options import LoadOptions
from tenuto.formats.header import Header
from tenuto.hardware import numa
from tenuto.hardware.cpu import within_quota
from tenuto.hardware.machine import Machine
from tenuto.hardware.memory import MEMORY_SHARE
from tenuto.memory import device_pool, planner, speed
from tenuto.memory.attention import AttentionScratch, attention_scratch
from tenuto.memory.placement import Share, Split, place
from tenuto.memory.speed import SpeedModel, StepWork
from tenuto.memory.state_size import StateSize, estimate_state

SHORT_DEPTH = 64  # tokens: a question, and the start of its answer

_PROCESS_BYTES = 75 * 10**6  # Python, NumPy and libllama
_TOKEN_BYTES = 250  # of the tokenizer's tables
_KEPT_CHECKPOINTS = 2  # for each conversation


@dataclass(frozen=True, slots=True)
class Division:
    """What a load decides."""

    split: Split
    capacity: Capacity
    attention: AttentionScratch
    mapped: bool  # the weights are too large for the budget
    ours: bool  # our kernels compute it
    keeps_shared: bool = False  # though mapped, all but the experts are packed
    refusal: str | None = None  # why a load would fail

    @property
    def packed(self) -> bool:
        """Whether the weights that every token reads are."""
        return self.ours and (self.keeps_shared or not self.mapped)

    @property
    def file_backed(self) -> bool:
        """Whether steps read the file's cached pages. llama.cpp's own kernels always may."""
        return self.mapped or not self.ours


@dataclass(frozen=True, slots=True)
class MemoryUse:
    """Of RAM or of a device, when every conversation has filled its context."""

    weights_bytes: int
    kv_bytes: int
    scratch_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.kv_bytes + self.scratch_bytes


@dataclass(frozen=True, slots=True)
class Forecast:
    header: Header
    machine: Machine
    options: LoadOptions
    division: Division
    numa: numa.Choice
    threads: int
    pace: SpeedModel

    @property
    def usage(self) -> dict[str | None, MemoryUse]:
        """By device. None is RAM."""
        work, capacity = self.pace.work, self.division.capacity
        step_tokens = self.pace.prompt_step_tokens(min(speed.PROMPT_TOKENS, self.context))
        return {
            name: _on_device(name, work, capacity)
            if name
            else _in_ram(work, self.division, step_tokens)
            for name in work.split.shares
        }

    @property
    def fits(self) -> bool:
        """In memory, without paging, however high --memory-limit may be."""
        in_ram = self.memory_bytes <= self.machine.memory.available_bytes
        return in_ram and not (self.division.mapped or self.division.refusal)

    @property
    def memory_bytes(self) -> int:
        return self.usage[None].total_bytes

    @property
    def context(self) -> int:
        return self.division.capacity.context

    @property
    def tokens_per_second(self) -> float:
        """Of one conversation that has just begun."""
        return self.pace.tokens_per_second(min(SHORT_DEPTH, self.context))

    @property
    def full_tokens_per_second(self) -> float:
        return self.pace.tokens_per_second(self.context)

    @property
    def prompt_tokens_per_second(self) -> float:
        return self.pace.prompt_tokens_per_second(min(speed.PROMPT_TOKENS, self.context))

    def changed(self, header: Header | None = None, **options: object) -> "Forecast":
        """For another build of the model, or with other options."""
        others = replace(self.options, **options)  # type: ignore[arg-type]
        return forecast(header or self.header, self.machine, others, self.division.capacity.slots)


def forecast(header: Header, machine: Machine, options: LoadOptions, parallel: int = 1) -> Forecast:
    state = estimate_state(header, options.cache_type)
    return forecast_division(
        header, machine, options, state, _divide(header, machine, options, state, parallel)
    )


def forecast_division(
    header: Header, machine: Machine, options: LoadOptions, state: StateSize, division: Division
) -> Forecast:
    """Of the NUMA policies that the options and the nodes' memory allow, it takes the faster."""
    split, capacity = division.split, division.capacity
    work = StepWork(header, state, split)
    one = replace(division, capacity=replace(capacity, cells=capacity.context, slots=1))
    most, alone = (_in_ram(work, each, capacity.step_tokens) for each in (division, one))
    cached_bytes = machine.memory.available_bytes - alone.scratch_bytes
    choices = numa.choices(machine.nodes, options.numa, alone.total_bytes, most.total_bytes)
    forecasts = []
    for choice in [c for c in choices if c.cores >= (options.threads or 0)] or choices[-1:]:
        threads = options.threads or within_quota(choice.cores, machine.quota)
        cpu = speed.cpu_computer(machine, choice, threads, ours=division.ours)
        computers: dict[str | None, speed.Computer] = {None: cpu}
        computers |= {d.name: speed.device_computer(machine, d, cpu) for d in split.devices}
        disk = machine.disk_bandwidth or speed.ASSUMED_DISK_BANDWIDTH
        pace = SpeedModel(
            work, computers, max(0, cached_bytes), disk, division.mapped, division.packed
        )
        forecasts.append(Forecast(header, machine, options, division, choice, threads, pace))
    return max(forecasts, key=lambda forecast: forecast.tokens_per_second)


def budget_bytes(machine: Machine, options: LoadOptions) -> int:
    return options.memory_limit_bytes or int(MEMORY_SHARE * machine.memory.available_bytes)


def _divide(
    header: Header, machine: Machine, options: LoadOptions, state: StateSize, parallel: int
) -> Division:
    """As `loading.plan_load`, where the estimated state stands in for a trial's verdict."""
    budget, ours = budget_bytes(machine, options), options.kernels != "stock"
    context = options.context or planner.default_context(header)
    split = place(header, machine.devices, options, state.cell_bytes, context, state.slot_bytes)
    on_cpu = split.left_on_cpu(header)
    mapped = not planner.weights_fit(on_cpu, budget)
    attends = ours and split.shares[None].cell_bytes > 0
    attention = attention_scratch(header, options.threads or machine.threads, ours=attends)
    weights = mapped, ours, mapped and planner.shared_weights_fit(on_cpu, budget)
    footprint = state.footprint(attention, lazy=planner.is_lazy(ours))
    try:
        wishes = (footprint, options.context, budget, parallel)
        capacity, _ = device_pool.plan_pool(header, split, *wishes)
    except MemoryLimitError as error:
        context = options.context or min(context, planner.LEAST_CONTEXT)
        return Division(split, Capacity(context, context), attention, *weights, str(error))
    return Division(split, capacity, attention, *weights)


def _on_device(name: str, work: StepWork, capacity: Capacity) -> MemoryUse:
    share = work.split.shares[name]
    masks_bytes = capacity.cells * (share.pool_cell_bytes - share.cell_bytes)
    return MemoryUse(
        share.weights_bytes, _kv_bytes(share, capacity), share.step_bytes + masks_bytes
    )


def _in_ram(work: StepWork, division: Division, step_tokens: int) -> MemoryUse:
    """Of the scratch memory that the planner sets aside, only what steps touch is resident."""
    share, state, row_bytes = work.split.shares[None], work.state, 2 * 4 * work.vocabulary
    capacity = division.capacity
    activations_bytes = max(0, share.scratch_bytes - capacity.step_rows * row_bytes)
    step_bytes = (
        activations_bytes * step_tokens // capacity.step_tokens + capacity.slots * row_bytes
    )
    step_bytes += division.attention.total_bytes(capacity.cells)
    window_bytes = min(state.window, capacity.context) * state.windowed_share * state.cell_bytes
    checkpoints_bytes = _KEPT_CHECKPOINTS * capacity.slots * int(state.slot_bytes + window_bytes)
    return MemoryUse(
        share.weights_bytes,
        _kv_bytes(share, capacity) + min(checkpoints_bytes, capacity.checkpoint_bytes),
        step_bytes + _PROCESS_BYTES + _TOKEN_BYTES * work.vocabulary,
    )


def _kv_bytes(share: Share, capacity: Capacity) -> int:
    return capacity.cells * share.cell_bytes + capacity.slots * share.slot_bytes
