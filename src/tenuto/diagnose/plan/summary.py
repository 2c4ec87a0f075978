"""A forecast for people and for programs."""

from dataclasses import asdict, astuple
from typing import Any

from tenuto.backend.embedding import pooling
from tenuto.core.units import format_bytes
from tenuto.hosting.performance.advice import format_speed
from tenuto.memory import speed
from tenuto.memory.forecast import SHORT_DEPTH, Forecast, budget_bytes
from tenuto.memory.planner import is_lazy

_LIMITS = {
    "weights": "reading the weights",
    "attention": "attention",
    "overhead": "waiting between small operations",
    "disk": "the disk",
}


def as_json(name: str, plan: Forecast, advice: list[str]) -> dict[str, Any]:
    header, machine, capacity = plan.header, plan.machine, plan.division.capacity
    generation = {
        "tokens_per_second": round(plan.tokens_per_second, 3),
        "full_context_tokens_per_second": round(plan.full_tokens_per_second, 3),
        "parallel_tokens_per_second": round(_together(plan), 3),
        "limited_by": _limit(plan),
    }
    return {
        "model": name,
        "quantization": header.quantization,
        "parameters": header.parameters,
        "weights_bytes": header.size_bytes,
        "active_bytes": plan.pace.work.active_bytes,
        "fits": plan.fits,
        "memory_bytes": plan.memory_bytes,
        "memory_assumes": _filling(plan),
        "empty_memory_bytes": plan.memory_bytes - _lazy_bytes(plan),
        "available_bytes": machine.memory.available_bytes,
        "budget_bytes": budget_bytes(machine, plan.options),
        "context": plan.context,
        "conversations": capacity.slots,
        "cells": capacity.cells,
        "placement": plan.division.split.description,
        "memory": {device or "RAM": asdict(usage) for device, usage in plan.usage.items()},
        "threads": plan.threads,
        "numa": plan.numa.policy,
        **(dict.fromkeys(generation) if pooling(header) else generation),
        "prompt_tokens_per_second": round(plan.prompt_tokens_per_second, 3),
        "assumed": _assumptions(plan),
        "advice": advice,
    }


def as_rows(name: str, plan: Forecast) -> list[tuple[str, str]]:
    header, machine = plan.header, plan.machine
    size, active = format_bytes(header.size_bytes), format_bytes(plan.pace.work.active_bytes)
    experts = f", of which a token reads {active}" * bool(plan.pace.work.expert_bytes)
    nodes = f" on {len(machine.nodes)} NUMA nodes" * (len(machine.nodes) > 1)
    quota = f" (a quota of {machine.quota:g})" if machine.quota else ""
    rows = [
        ("Model", f"{name}: {header.architecture}, {header.quantization}, {size}{experts}"),
        ("Machine", f"{machine.name}: {machine.cores} cores{nodes}{quota}"),
        (
            "",
            f"{format_bytes(machine.rates.bandwidth)}/s from memory{' on each node' * bool(nodes)}",
        ),
        ("", str(machine.memory)),
        ("Fits", f"{'yes' if plan.fits else 'no'}, {_filling(plan)}"),
    ]
    for device, usage in plan.usage.items():
        parts = " + ".join(
            f"{format_bytes(size_bytes)} {part}"
            for part, size_bytes in zip(("weights", "KV", "scratch"), astuple(usage), strict=True)
        )
        rows.append((device or "RAM", f"{format_bytes(usage.total_bytes)} = {parts}"))
    rows += [("Placement", plan.division.split.description), ("Threads", _threads(plan))]
    rows.append(("Prompt", format_speed(plan.prompt_tokens_per_second)))
    rows += [] if pooling(header) else _generation_rows(plan)
    return rows + [("Assumed", text) for text in _assumptions(plan)]


def _generation_rows(plan: Forecast) -> list[tuple[str, str]]:
    alone, slots = format_speed(plan.tokens_per_second), plan.division.capacity.slots
    rows = [
        ("Generation", f"{alone}, limited by {_LIMITS[_limit(plan)]}"),
        ("", f"{format_speed(plan.full_tokens_per_second)} with the context full"),
    ]
    if slots > 1:
        rows.append(("", f"{format_speed(_together(plan))} for {slots} at once"))
    return rows


def _filling(plan: Forecast) -> str:
    capacity = plan.division.capacity
    if capacity.slots == 1:
        return f"with a full context of {capacity.context:,} tokens"
    return (
        f"with {capacity.slots} conversations of up to {capacity.context:,} tokens, "
        f"and {capacity.cells:,} in all"
    )


def _lazy_bytes(plan: Forecast) -> int:
    """What takes memory only as cells are used: the KV, and attention's scratch memory."""
    division = plan.division
    attention_bytes = division.attention.total_bytes(division.capacity.cells)
    return plan.usage[None].kv_bytes + attention_bytes if is_lazy(division.ours) else 0


def _threads(plan: Forecast) -> str:
    choice = plan.numa
    if choice.policy == "off":
        return str(plan.threads)
    where = "interleaved over all" if choice.policy == "interleave" else "isolated on one of the"
    return f"{plan.threads}, {where} NUMA nodes: {choice.reason}"


def _together(plan: Forecast) -> float:
    return plan.pace.tokens_per_second(SHORT_DEPTH, plan.division.capacity.slots)


def _limit(plan: Forecast) -> str:
    parts = plan.pace.step_seconds(1, 1, SHORT_DEPTH)
    return max(parts, key=parts.__getitem__)


def _assumptions(plan: Forecast) -> list[str]:
    """What was neither measured nor given."""
    machine, assumed = plan.machine, []
    if machine.disturbed:
        assumed.append("the machine stays as busy as it was when it was measured")
    for device in plan.division.split.devices:
        if device.kind == "rpc":
            assumed.append(f"{device.name} is as fast as this machine")
        elif device.name not in machine.device_bandwidths:
            assumed.append(f"{device.name} reads {format_bytes(speed.ASSUMED_GPU_BANDWIDTH)}/s")
    if plan.pace.missing_bytes() and not machine.disk_bandwidth:
        assumed.append(f"the disk reads {format_bytes(speed.ASSUMED_DISK_BANDWIDTH)}/s")
    return assumed
