"""From a model's file and the user's options to a plan for running it on this machine."""

import sys
from dataclasses import dataclass, replace

from tenuto.backend import kernels
from tenuto.backend.probe import Verdict, probe
from tenuto.backend.weights import Placement
from tenuto.errors import ModelFileError, UnsupportedModelError
from tenuto.events import Notice, Report
from tenuto.hardware import planner
from tenuto.hardware.cpu import default_threads
from tenuto.hardware.memory import available_bytes
from tenuto.header import Header
from tenuto.model import Capacity
from tenuto.options import LoadOptions
from tenuto.units import format_bytes


@dataclass(frozen=True, slots=True)
class LoadPlan:
    placement: Placement
    capacity: Capacity
    threads: int
    verdict: Verdict
    memory_bytes: int  # of RAM, once its pool is full

    @property
    def exact(self) -> bool:
        return self.verdict.exact


def plan_load(header: Header, options: LoadOptions, report: Report, parallel: int = 1) -> LoadPlan:
    """Reports each choice that will make the model slower or worse than the user may expect."""
    budget_bytes = memory_budget(options)
    threads = _threads(options, report)
    placement = Placement(
        _instruction_set(options, report), mapped=not planner.weights_fit(header, budget_bytes)
    )
    if placement.mapped:
        report(
            Notice(
                f"The weights take {format_bytes(header.size_bytes)}, too much for the "
                f"{format_bytes(budget_bytes)} that may be used. They will be read from the file "
                "as needed, which is slow. A smaller quantization would be faster."
            )
        )
    placement, verdict = _try_out(header, placement, threads, options, report)
    if placement.instruction_set and not placement.mapped:
        _warn_if_untuned(header, placement.instruction_set, report)

    if parallel > 1 and not verdict.batches:
        report(Notice("llama.cpp cannot batch this model, so its conversations will take turns."))
    plan = LoadPlan(placement, Capacity(0, 0), threads, verdict, 0)
    return plan_pool(header, plan, options, report, parallel)


def plan_pool(
    header: Header, plan: LoadPlan, options: LoadOptions, report: Report, parallel: int
) -> LoadPlan:
    """The weights stay where `plan` has them, and get the KV pool that `options` ask for."""
    placement, verdict, budget_bytes = plan.placement, plan.verdict, memory_budget(options)
    parallel = parallel if verdict.batches else 1
    lazy = placement.instruction_set is not None and sys.platform == "linux"
    footprint = planner.Footprint(
        verdict.cell_bytes, verdict.slot_bytes, lazy, verdict.rewinds, verdict.window
    )
    capacity = planner.plan_capacity(header, footprint, options.context, budget_bytes, parallel)
    _warn_of_context(header, options, capacity.context, report)
    memory_bytes = planner.most_bytes(header, footprint, capacity, budget_bytes)
    return replace(plan, capacity=capacity, memory_bytes=memory_bytes)


def memory_budget(options: LoadOptions) -> int:
    return options.memory_limit_bytes or int(planner.MEMORY_SHARE * available_bytes())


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


def _try_out(
    header: Header, placement: Placement, threads: int, options: LoadOptions, report: Report
) -> tuple[Placement, Verdict]:
    """Whatever llama.cpp can run must run, if need be without our kernels."""
    try:
        return placement, probe(header, placement, threads, options.cache_type, report)
    except (ModelFileError, UnsupportedModelError) as error:
        if not placement.instruction_set:
            raise
        stock = replace(placement, instruction_set=None)
        verdict = probe(header, stock, threads, options.cache_type, report)
        report(Notice(f"Using llama.cpp's slower kernels, since Tenuto's failed: {error}"))
        return stock, verdict


def _warn_if_untuned(header: Header, instruction_set: str, report: Report) -> None:
    tuned_bytes = sum(tensor.size_bytes for tensor in kernels.packable(header, instruction_set))
    if tuned_bytes < header.size_bytes / 2:
        report(
            Notice(
                f"Tenuto has no tuned kernels for most of this {header.quantization} model on this "
                "processor. --kernels stock may be faster, but gives up exact results."
            )
        )


def _warn_of_context(header: Header, options: LoadOptions, context: int, report: Report) -> None:
    own = header.get("context_length") or context
    if context > own:
        report(Notice(f"This model was trained for {own} tokens, and may write nonsense beyond."))
    elif options.context is None and context < min(own, planner.DEFAULT_CONTEXT):
        report(Notice(f"Memory allows a context of only {context} tokens."))
