"""What to change, and what to leave alone. Every figure in a piece of advice is a forecast."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tenuto.core.units import format_bytes
from tenuto.formats.header import TENSOR_TYPES, Header, TensorInfo
from tenuto.memory.planner import Plan
from tenuto.memory.sizes import LEAST_CONTEXT, weights_fit

FLUENT_TOKENS_PER_SECOND = 10  # a little faster than most people read

_LARGE_BYTES = 4 * 10**9  # from here on, people go looking for settings
_FOUR_BITS = 5.5  # for each weight, with scales and the few tensors that keep more
_F16, _Q4_0, _Q6_K, _Q8_0 = 1, 2, 14, 8


def advise(plan: Plan) -> list[str]:
    """The most important first. A small model that runs well needs none."""
    parts = (
        _on_memory,
        _on_quantization,
        _on_size,
        _on_context,
        _on_devices,
        _on_threads,
        _on_swap,
    )
    return [text for part in parts for text in part(plan)]


def is_slow(plan: Plan) -> bool:
    return plan.forecast.tokens_per_second < FLUENT_TOKENS_PER_SECOND


def bits_per_weight(header: Header) -> float:
    return 8 * header.size_bytes / max(header.parameters, 1)


def in_four_bits(plan: Plan) -> Plan | None:
    """None, if it has no more than that already."""
    if bits_per_weight(plan.header) <= _FOUR_BITS:
        return None
    smaller = _retyped(plan.header, _Q4_0, outputs=(_Q6_K, _Q8_0))
    return plan.changed(smaller) if smaller.size_bytes < 0.9 * plan.header.size_bytes else None


def format_speed(tokens_per_second: float) -> str:
    """With no more digits than a forecast deserves."""
    return f"{float(f'{tokens_per_second:.2g}'):,g} tokens a second"


def _on_memory(plan: Plan) -> Iterator[str]:
    available_bytes = plan.machine.memory.available_bytes
    if plan.refusal:
        yield plan.refusal
    elif plan.main.placement.mapped:
        megabytes = max(
            1, int(min(1.2 * plan.forecast.memory_bytes, 0.97 * available_bytes) / 10**6)
        )
        wanted = plan.changed(memory_limit=f"{megabytes}MB")
        weights = format_bytes(plan.forecast.usage[None].weights_bytes)
        budget = format_bytes(plan.budget_bytes)
        way_out = (
            f" With --memory-limit {megabytes}MB it fits, and writes "
            f"{format_speed(wanted.forecast.tokens_per_second)}."
        )
        yield (
            f"The weights take {weights}, too much for the {budget} that may be used, so they "
            f"are read from the file as needed.{way_out * wanted.fits}"
        )
    elif not plan.fits:
        yield (
            f"It needs {format_bytes(plan.forecast.memory_bytes)}, and "
            f"{format_bytes(available_bytes)} are available. "
            "Lower --memory-limit or --context, or close other programs."
        )


def _on_quantization(plan: Plan) -> Iterator[str]:
    large = plan.header.size_bytes >= _LARGE_BYTES
    if smaller := in_four_bits(plan):
        if large or is_slow(plan) or not plan.fits:
            yield (
                f"Use a 4-bit GGUF, such as Q4_K_M: about {format_bytes(smaller.header.size_bytes)}"
                f" in place of {format_bytes(plan.header.size_bytes)}, and "
                f"{format_speed(smaller.forecast.tokens_per_second)}. It loses little quality."
            )
    elif large and plan.fits and not is_slow(plan):
        whole = plan.changed(_retyped(plan.header, _F16, outputs=(_F16,)))
        yield (
            f"Keep to a 4-bit GGUF like this one. In 16 bits it would take "
            f"{format_bytes(whole.header.size_bytes)}, and write "
            f"{format_speed(whole.forecast.tokens_per_second)}."
        )


def _on_size(plan: Plan) -> Iterator[str]:
    """Where no quantization is enough."""
    best = in_four_bits(plan) or plan
    budget = plan.budget_bytes
    if not weights_fit(best.main.split.left_on_cpu(best.header), budget):
        yield f"A smaller model would fit: choose a file of {format_bytes(0.7 * budget)} or less."
    elif is_slow(best):
        active_bytes = best.forecast.speed.work.active_bytes
        fluent_bytes = active_bytes * best.forecast.tokens_per_second / FLUENT_TOKENS_PER_SECOND
        yield (
            f"A smaller model would be faster. Each token reads {format_bytes(active_bytes)} of "
            f"weights; for {format_speed(FLUENT_TOKENS_PER_SECOND)}, choose a file of about "
            f"{format_bytes(fluent_bytes)}, or a mixture of experts with that much active."
        )


def _on_context(plan: Plan) -> Iterator[str]:
    slows = plan.forecast.full_tokens_per_second < min(
        0.8 * plan.forecast.tokens_per_second, FLUENT_TOKENS_PER_SECOND
    )
    context = max(LEAST_CONTEXT, 2 ** int(math.log2(plan.context) - 2))
    if context >= plan.context or not (slows or plan.refusal):
        return
    shorter = plan.changed(context=context)
    if shorter.fits:
        yield (
            f"A smaller context would be faster once it fills. With --context {context} it takes "
            f"{format_bytes(shorter.forecast.memory_bytes)}, and keeps above "
            f"{format_speed(shorter.forecast.full_tokens_per_second)}."
        )


def _on_devices(plan: Plan) -> Iterator[str]:
    split, options = plan.main.split, plan.options
    if split.cpu_experts and None not in split.layers:
        yield (
            "Leave the placement to Tenuto: shared weights and KV on the GPU, and in RAM the "
            "experts that do not fit there. The CPU computes those, so no weights cross the bus."
        )
    if plan.machine.devices and (options.device == "cpu" or options.gpu_layers is not None):
        automatic = plan.changed(device="auto", gpu_layers=None)
        if automatic.forecast.tokens_per_second > 1.2 * plan.forecast.tokens_per_second:
            speed = format_speed(automatic.forecast.tokens_per_second)
            yield f"Without --device and --gpu-layers, more is on the GPU, and it writes {speed}."


def _on_threads(plan: Plan) -> Iterator[str]:
    machine, choice, threads = plan.machine, plan.forecast.numa, plan.forecast.threads
    if threads > machine.threads:
        yield (
            f"{threads} threads would wait for each other on {machine.threads} cores, and be "
            "slower than this plan says. Leave --threads out."
        )
    elif len(machine.nodes) > 1:
        yield f"Use physical cores only: {threads} threads. Hyper-threads add only waiting."
    if len(machine.nodes) < 2:
        return
    automatic = plan.changed(numa="auto", threads=None).forecast
    if automatic.tokens_per_second > 1.1 * plan.forecast.tokens_per_second:
        yield f"Without --numa and --threads it writes {format_speed(automatic.tokens_per_second)}."
    elif choice.policy != "off":
        yield f"Tenuto sets the NUMA policy itself ({choice.policy}), so numactl is not needed."


def _on_swap(plan: Plan) -> Iterator[str]:
    if plan.main.placement.mapped:
        yield "Add no swap file: weights are read from their own file, which needs no writes."
    elif plan.fits and plan.header.size_bytes >= _LARGE_BYTES:
        spare = format_bytes(plan.machine.memory.available_bytes - plan.forecast.memory_bytes)
        yield f"Add no swap file: it fits with {spare} to spare, and swap is as slow as the disk."


def _retyped(header: Header, kind: int, outputs: tuple[int, ...]) -> Header:
    """The same model with its matrices in another type, as far as their rows allow it."""
    tied = all(tensor.name != "output.weight" for tensor in header.tensors)

    def retype(tensor: TensorInfo) -> TensorInfo:
        is_output = tensor.name == ("token_embd.weight" if tied else "output.weight")
        for wanted in outputs if is_output else (kind,):
            _, block_weights, block_bytes = TENSOR_TYPES[wanted]
            is_matrix = len(tensor.shape) > 1 and "gate_inp" not in tensor.name
            if is_matrix and tensor.shape[0] % block_weights == 0:
                size_bytes = math.prod(tensor.shape) // block_weights * block_bytes
                return replace(tensor, type=wanted, size_bytes=size_bytes)
        return tensor

    return replace(header, tensors=tuple(map(retype, header.tensors)))
