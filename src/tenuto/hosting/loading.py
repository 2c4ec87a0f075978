"""From a model's file and the user's options to a plan for running it on this machine."""

from contextlib import suppress
from dataclasses import dataclass, replace

from tenuto.backend import devices, kernels, race
from tenuto.backend.probe import ProbeResult, probe
from tenuto.backend.unsupported import check_is_model
from tenuto.backend.weights import Placement
from tenuto.core.errors import EngineError, MemoryLimitError, ModelFileError, UnsupportedModelError
from tenuto.core.events import Notice, Report
from tenuto.core.model import Capacity
from tenuto.core.options import Kernels, LoadOptions
from tenuto.core.units import format_bytes
from tenuto.formats.header import Header
from tenuto.hardware.cpu import default_threads
from tenuto.hardware.device import Device
from tenuto.hardware.memory import MEMORY_SHARE, available_bytes
from tenuto.memory import device_pool, planner
from tenuto.memory.attention import AttentionScratch, attention_scratch
from tenuto.memory.placement import Layout, Split, place


@dataclass(frozen=True, slots=True)
class LoadPlan:
    placement: Placement
    capacity: Capacity
    threads: int
    verdict: ProbeResult
    memory_bytes: int  # of RAM, once its pool is full
    split: Split | None = None  # if any of the model is not on the CPU

    @property
    def exact(self) -> bool:
        return self.verdict.exact

    @property
    def kernels(self) -> Kernels:
        """The option that gives these kernels again, with no race."""
        return "exact" if self.placement.instruction_set else "stock"

    @property
    def rewinds(self) -> bool:
        """Whether the last few tokens can always be taken back. A sliding window still has them."""
        return self.verdict.rewinds or (self.verdict.window > 0 and not self.verdict.slot_bytes)

    def attention(self, header: Header) -> AttentionScratch:
        on_cpu = self.split.shares[None].cell_bytes if self.split else self.verdict.cell_bytes
        ours = bool(self.placement.instruction_set and on_cpu)
        return attention_scratch(header, self.threads, ours=ours)


def plan_load(header: Header, options: LoadOptions, report: Report, parallel: int = 1) -> LoadPlan:
    """Reports each choice that will make the model slower or worse than the user may expect."""
    check_is_model(header, header.paths[0])
    threads = _threads(options, report)
    trials = _Trials(header, options, threads, _instruction_set(options, report), report)
    plan = _on_devices(trials, report) or _on_cpu(trials, report)
    placement = plan.placement
    on_cpu = plan.split.left_on_cpu(header) if plan.split else header
    if plan.split:
        report(Notice(f"Running {plan.split.description}."))
    if placement.mapped:
        _warn_of_paging(on_cpu, memory_budget(options), report)
    if parallel > 1 and not plan.verdict.batches:
        report(Notice("llama.cpp cannot batch this model, so its conversations will take turns."))
    return plan_pool(header, plan, options, report, parallel)


def plan_pool(
    header: Header, plan: LoadPlan, options: LoadOptions, report: Report, parallel: int
) -> LoadPlan:
    """The weights stay where `plan` has them, and get the KV pool that `options` ask for."""
    placement, verdict, budget_bytes = plan.placement, plan.verdict, memory_budget(options)
    parallel = parallel if verdict.batches else 1
    lazy = planner.is_lazy(placement.instruction_set is not None)
    footprint = planner.Footprint(
        verdict.cell_bytes,
        verdict.slot_bytes,
        lazy,
        verdict.rewinds,
        verdict.window,
        plan.attention(header),
    )
    if plan.split:
        capacity, memory_bytes = device_pool.plan_pool(
            header, plan.split, footprint, options.context, budget_bytes, parallel
        )
    else:
        capacity = planner.plan_capacity(header, footprint, options.context, budget_bytes, parallel)
        memory_bytes = planner.most_bytes(header, footprint, capacity, budget_bytes)
    _warn_of_context(header, options, capacity.context, report)
    capacity = replace(capacity, paged=placement.mapped)
    return replace(plan, capacity=capacity, memory_bytes=memory_bytes)


def memory_budget(options: LoadOptions) -> int:
    return options.memory_limit_bytes or int(MEMORY_SHARE * available_bytes())


def _threads(options: LoadOptions, report: Report) -> int:
    cores = default_threads()
    if options.threads and options.threads > cores:
        cause = f"{options.threads} threads will share {cores} physical cores"
        report(Notice(f"{cause}, which is usually slower than --threads {cores}."))
    return options.threads or cores


def _instruction_set(options: LoadOptions, report: Report) -> str | None:
    if options.kernels == "stock":
        return None
    if problem := kernels.attach():
        report(Notice(f"Using llama.cpp's slower kernels. Tenuto's cannot be used: {problem}."))
        return None
    return kernels.instruction_set()


@dataclass(slots=True)
class _Trials:
    """Makes plans that have run once, and have no pool yet."""

    header: Header
    options: LoadOptions
    threads: int
    instruction_set: str | None
    report: Report

    def try_out(self, split: Split | None) -> LoadPlan:
        """Whatever llama.cpp can run must run, if need be without our kernels."""
        placement = self._placement(split)
        try:
            verdict = self._probe(placement)
        except (ModelFileError, UnsupportedModelError) as error:
            if not placement.instruction_set:
                raise
            placement = replace(placement, instruction_set=None)
            verdict = self._probe(placement)
            cause = f"since Tenuto's failed: {error}"
            self.report(Notice(f"Using llama.cpp's slower kernels, {cause}"))
            self.instruction_set = None
        return LoadPlan(placement, Capacity(0, 0), self.threads, verdict, 0, split)

    def on_stock(self) -> LoadPlan:
        return replace(self, instruction_set=None).try_out(None)

    def _placement(self, split: Split | None) -> Placement:
        on_cpu = split.left_on_cpu(self.header) if split else self.header
        budget_bytes = memory_budget(self.options)
        mapped = not planner.weights_fit(on_cpu, budget_bytes)
        keeps_shared = mapped and planner.shared_weights_fit(on_cpu, budget_bytes)
        layout = Layout(split.layers, split.output, split.cpu_experts) if split else None
        return Placement(self.instruction_set, mapped, layout, keeps_shared)

    def _probe(self, placement: Placement) -> ProbeResult:
        """A worker that this process holds would not serve the trial, so the CPU stands in."""
        if any(map(devices.is_held, placement.layer_counts)):
            stand_in = replace(self._placement(None), instruction_set=placement.instruction_set)
            return replace(self._probe(stand_in), exact=False)
        return probe(self.header, placement, self.threads, self.options.cache_type, self.report)


def _on_cpu(trials: _Trials, report: Report) -> LoadPlan:
    """On our kernels, unless llama.cpp's are clearly faster. A mapped model waits for the disk."""
    header, plan = trials.header, trials.try_out(None)
    ours = plan.placement.instruction_set
    may_race = trials.options.kernels == "auto" and not plan.placement.mapped
    if not (ours and may_race and race.is_open(header)):
        return plan
    result = race.run(header, plan.threads, report)
    if result and result.stock_won:
        with suppress(ModelFileError, UnsupportedModelError):
            plan = trials.on_stock()
            report(Notice(result.consequence))
    elif not (result or kernels.suit(header, ours)):
        report(
            Notice(
                f"Tenuto has no tuned kernels for most of this {header.quantization} model on this "
                "processor. --kernels stock may be faster, but gives up exact results."
            )
        )
    return plan


def _on_devices(trials: _Trials, report: Report) -> LoadPlan | None:
    """None leaves it all to the CPU, which is no answer to a user who has said where it goes."""
    options = trials.options
    if options.gpu_layers == 0:
        return None
    found = devices.devices(options.rpc, gpus=options.device != "cpu")
    if not found and not options.tensor_split:
        if options.device != "cpu" and (options.gpu_layers or options.cpu_moe):
            command = devices.build_command("-DGGML_CUDA=ON")
            way_out = f"To build it for CUDA (or likewise VULKAN): {command}"
            report(Notice(f"Using only the CPU, since llama.cpp finds no GPU. {way_out}"))
        return None
    try:
        plan = _try_devices(trials, found)
    except (EngineError, MemoryLimitError, ModelFileError, UnsupportedModelError) as error:
        if options.rpc or options.gpu_layers or options.tensor_split:
            raise
        plan = trials.try_out(None)  # raises if the fault is the file's
        report(Notice(f"Using only the CPU, since the model failed on the GPU: {error}"))
        return plan
    if not plan:
        free = ", ".join(f"{d.name} has {format_bytes(d.free_bytes)} free" for d in found)
        report(Notice(f"Using only the CPU, since no layer fits elsewhere: {free}."))
    return plan


def _try_devices(trials: _Trials, found: list[Device]) -> LoadPlan | None:
    """Only a trial tells how large the KV is, and that may move layers to another placement."""
    header, options = trials.header, trials.options
    split = place(header, found, options, cell_bytes=0, context=0)
    if device := split.overfull:
        raise device_pool.too_full(split, device, split.shares[device.name].total_bytes)
    if not split.devices:
        return None
    verdict = trials.try_out(split).verdict
    context = options.context or planner.default_context(header)
    split = place(header, found, options, verdict.cell_bytes, context, verdict.slot_bytes)
    return trials.try_out(split) if split.devices else None


def _warn_of_paging(header: Header, budget_bytes: int, report: Report) -> None:
    report(
        Notice(
            f"The weights take {format_bytes(header.size_bytes)}, too much for the "
            f"{format_bytes(budget_bytes)} that may be used. They will be read from the file "
            "as needed, which is slow. A smaller quantization would be faster."
        )
    )


def _warn_of_context(header: Header, options: LoadOptions, context: int, report: Report) -> None:
    own = header.get("context_length") or context
    if context > own:
        report(Notice(f"This model was trained for {own} tokens, and may write nonsense beyond."))
    elif options.context is None and context < min(own, planner.DEFAULT_CONTEXT):
        report(Notice(f"Memory allows a context of only {context} tokens."))
