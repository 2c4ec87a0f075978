"""How fast a planned model will be, and how much of its reserved memory it will really touch."""

from dataclasses import dataclass, replace
from statistics import median

from tenuto.core.model import Capacity
from tenuto.core.options import LoadOptions
from tenuto.engine.cache import CHECKPOINTS_PER_SLOT
from tenuto.hardware import numa
from tenuto.hardware.cpu import within_quota
from tenuto.hardware.machine import Machine
from tenuto.memory import speed
from tenuto.memory.placement import MemoryUse, Share
from tenuto.memory.pool import PlannedModel, state_bytes
from tenuto.memory.profile import Profile
from tenuto.memory.speed import SpeedModel, StepWork

SHORT_DEPTH = 64  # tokens: a question, and the start of its answer

_PROCESS_BYTES = 85 * 10**6  # Python, NumPy and libllama
_TOKEN_BYTES = 350  # of the tokenizer's tables


@dataclass(frozen=True, slots=True)
class Forecast:
    model: PlannedModel
    numa: numa.Choice
    threads: int
    speed: SpeedModel

    @property
    def usage(self) -> dict[str | None, MemoryUse]:
        """By device, when every conversation has filled its context. None is RAM."""
        capacity = self.model.capacity
        step_tokens = self.speed.prompt_step_tokens(min(speed.PROMPT_TOKENS, capacity.context))
        in_ram = _in_ram(self.model, capacity, self.speed.work.vocabulary, step_tokens)
        shares = self.model.split.shares.items()
        return {name: _on_device(share, capacity) if name else in_ram for name, share in shares}

    @property
    def memory_bytes(self) -> int:
        return self.usage[None].total_bytes

    @property
    def tokens_per_second(self) -> float:
        """Of one conversation that has just begun."""
        return self.speed.tokens_per_second(min(SHORT_DEPTH, self.model.capacity.context))

    @property
    def full_tokens_per_second(self) -> float:
        return self.speed.tokens_per_second(self.model.capacity.context)

    @property
    def prompt_tokens_per_second(self) -> float:
        length = min(speed.PROMPT_TOKENS, self.model.capacity.context)
        return self.speed.prompt_tokens_per_second(length)


def forecast(model: PlannedModel, machine: Machine, options: LoadOptions) -> Forecast:
    """Of the NUMA policies that the options and the nodes' memory allow, it takes the faster."""
    work, placement = StepWork(model.header, model.state, model.split), model.placement
    full, one = model.capacity, replace(model.capacity, cells=model.capacity.context, slots=1)
    most, alone = (_in_ram(model, each, work.vocabulary, full.step_tokens) for each in (full, one))
    cached_bytes = max(0, machine.memory.available_bytes - alone.scratch_bytes)
    disk = machine.disk_bandwidth or speed.ASSUMED_DISK_BANDWIDTH
    choices = numa.choices(machine.nodes, options.numa, alone.total_bytes, most.total_bytes)
    corrections = [_correction(model, machine, kind) for kind in ("generation", "prompt")]
    forecasts = []
    for choice in [c for c in choices if c.cores >= (options.threads or 0)] or choices[-1:]:
        threads = options.threads or within_quota(choice.cores, machine.quota)
        cpu = speed.cpu_computer(machine, choice, threads, ours=bool(placement.instruction_set))
        computers: dict[str | None, speed.Computer] = {None: cpu}
        computers |= {d.name: speed.device_computer(machine, d, cpu) for d in model.split.devices}
        steps = SpeedModel(work, computers, cached_bytes, disk, placement, *corrections)
        forecasts.append(Forecast(model, choice, threads, steps))
    return max(forecasts, key=lambda forecast: forecast.tokens_per_second)


def learns_from_runs(model: Profile) -> bool:
    """The other ways to run depend on more than this machine's processor and memory."""
    placement = model.placement
    return bool(placement.instruction_set) and not (placement.mapped or placement.layout)


def likeness(model: Profile) -> str:
    """Models that agree in this run equally fast."""
    return f"{model.header.architecture} {model.split.shares[None].weights_bytes}"


def _correction(model: Profile, machine: Machine, kind: str) -> float:
    """What real runs of this model had, over their forecasts. Failing those, the other models'."""
    ratios: dict[str, list[float]] = {}
    for run in machine.runs if learns_from_runs(model) else ():
        if run.kind == kind:
            ratios.setdefault(run.model, []).append(run.ratio)
    return median(ratios.get(likeness(model)) or [*map(median, ratios.values())] or [1])


def _on_device(share: Share, capacity: Capacity) -> MemoryUse:
    masks_bytes = capacity.cells * (share.pool_cell_bytes - share.cell_bytes)
    kv_bytes = capacity.cells * share.cell_bytes + capacity.slots * share.slot_bytes
    return MemoryUse(share.weights_bytes, kv_bytes, share.step_bytes + masks_bytes)


def _in_ram(
    model: PlannedModel, capacity: Capacity, vocabulary: int, step_tokens: int
) -> MemoryUse:
    """Of the scratch memory that the planner sets aside, only what steps touch is resident."""
    share, state, row_bytes = model.split.shares[None], model.state, 2 * 4 * vocabulary
    activations_bytes = max(0, share.scratch_bytes - capacity.step_rows * row_bytes)
    step_bytes = (
        activations_bytes * step_tokens // capacity.step_tokens + capacity.slots * row_bytes
    )
    step_bytes += model.attention.total_bytes(capacity.cells)
    window_bytes = min(state.window, capacity.context) * state.windowed_share * state.cell_bytes
    checkpoints_bytes = CHECKPOINTS_PER_SLOT * capacity.slots * int(state.slot_bytes + window_bytes)
    kv_bytes = state_bytes(model, capacity) + min(checkpoints_bytes, capacity.checkpoint_bytes)
    kv_bytes += capacity.copies_bytes
    own_bytes = _PROCESS_BYTES + _TOKEN_BYTES * vocabulary
    return MemoryUse(share.weights_bytes, kv_bytes, step_bytes + own_bytes + model.set_aside_bytes)
