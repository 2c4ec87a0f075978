"""A plan, worded for people and for programs."""

from dataclasses import asdict, astuple
from typing import Any

from tenuto.backend.embedding import pooling
from tenuto.core.units import format_bytes
from tenuto.diagnose.guessing import outlook
from tenuto.hosting.performance.advice import format_speed
from tenuto.memory import speed
from tenuto.memory.forecast import SHORT_DEPTH
from tenuto.memory.planner import Plan

_LIMITS = {
    "weights": "reading the weights",
    "attention": "attention",
    "overhead": "waiting between small operations",
    "disk": "the disk",
}


def as_json(name: str, plan: Plan, advice: list[str], *, elsewhere: bool = False) -> dict[str, Any]:
    header, forecast, capacity = plan.header, plan.forecast, plan.main.capacity
    generation = {
        "tokens_per_second": round(forecast.tokens_per_second, 3),
        "full_context_tokens_per_second": round(forecast.full_tokens_per_second, 3),
        "parallel_tokens_per_second": round(_together(plan), 3),
        "limited_by": _limit(plan),
    }
    return {
        "model": name,
        "quantization": header.quantization,
        "parameters": header.parameters,
        "weights_bytes": header.size_bytes,
        "active_bytes": forecast.speed.work.active_bytes,
        "fits": plan.fits,
        "memory_bytes": forecast.memory_bytes,
        "memory_assumes": _filling(plan),
        "empty_memory_bytes": forecast.memory_bytes - _lazy_bytes(plan),
        "available_bytes": plan.machine.memory.available_bytes,
        "budget_bytes": plan.budget_bytes,
        "context": plan.context,
        "conversations": capacity.slots,
        "cells": capacity.cells,
        "placement": plan.main.split.description,
        "memory": {device or "RAM": asdict(usage) for device, usage in forecast.usage.items()},
        "image_encoder_bytes": plan.main.encoder_bytes,
        "threads": forecast.threads,
        "numa": forecast.numa.policy,
        **(dict.fromkeys(generation) if pooling(header) else generation),
        "prompt_tokens_per_second": round(forecast.prompt_tokens_per_second, 3),
        "guessing": asdict(found) if (found := outlook(plan, elsewhere=elsewhere)) else None,
        "assumed": _assumptions(plan),
        "advice": advice,
    }


def as_rows(name: str, plan: Plan, *, elsewhere: bool = False) -> list[tuple[str, str]]:
    header, machine, forecast = plan.header, plan.machine, plan.forecast
    size, work = format_bytes(header.size_bytes), forecast.speed.work
    experts = f", of which a token reads {format_bytes(work.active_bytes)}" * bool(
        work.expert_bytes
    )
    nodes = f" on {len(machine.nodes)} NUMA nodes" * (len(machine.nodes) > 1)
    quota = f" (a quota of {machine.quota:g})" if machine.quota else ""
    bandwidth = format_bytes(machine.rates.bandwidth)
    rows = [
        ("Model", f"{name}: {header.architecture}, {header.quantization}, {size}{experts}"),
        ("Machine", f"{machine.name}: {machine.cores} cores{nodes}{quota}"),
        ("", f"{bandwidth}/s from memory{' on each node' * bool(nodes)}"),
        ("", str(machine.memory)),
        ("Fits", f"{'yes' if plan.fits else 'no'}, {_filling(plan)}"),
    ]
    for device, usage in forecast.usage.items():
        parts = " + ".join(
            f"{format_bytes(size_bytes)} {part}"
            for part, size_bytes in zip(("weights", "KV", "scratch"), astuple(usage), strict=True)
        )
        rows.append((device or "RAM", f"{format_bytes(usage.total_bytes)} = {parts}"))
    if encoder_bytes := plan.main.encoder_bytes:
        rows.append(
            ("Images", f"{format_bytes(encoder_bytes)} of that scratch, from the first image")
        )
    rows += [("Placement", plan.main.split.description), ("Threads", _threads(plan))]
    rows.append(("Prompt", format_speed(forecast.prompt_tokens_per_second)))
    rows += [] if pooling(header) else _generation_rows(plan)
    if found := outlook(plan, elsewhere=elsewhere):
        command = ", which `tenuto pull MODEL --draft` fetches" * (not found.is_here)
        rows.append(("Guessing", f"{found}{command}"))
    return rows + [("Assumed", text) for text in _assumptions(plan)]


def _generation_rows(plan: Plan) -> list[tuple[str, str]]:
    alone, slots = format_speed(plan.forecast.tokens_per_second), plan.main.capacity.slots
    rows = [
        ("Generation", f"{alone}, limited by {_LIMITS[_limit(plan)]}"),
        ("", f"{format_speed(plan.forecast.full_tokens_per_second)} with the context full"),
    ]
    if slots > 1:
        rows.append(("", f"{format_speed(_together(plan))} for {slots} at once"))
    return rows


def _filling(plan: Plan) -> str:
    capacity = plan.main.capacity
    if capacity.slots == 1:
        return f"with a full context of {capacity.context:,} tokens"
    return (
        f"with {capacity.slots} conversations of up to {capacity.context:,} tokens, "
        f"and {capacity.cells:,} in all"
    )


def _lazy_bytes(plan: Plan) -> int:
    """What takes memory only as cells are used: the KV, and attention's scratch memory."""
    attention_bytes = plan.main.attention.total_bytes(plan.main.capacity.cells)
    return plan.forecast.usage[None].kv_bytes + attention_bytes if plan.main.is_lazy else 0


def _threads(plan: Plan) -> str:
    choice = plan.forecast.numa
    if choice.policy == "off":
        return str(plan.forecast.threads)
    where = "interleaved over all" if choice.policy == "interleave" else "isolated on one of the"
    return f"{plan.forecast.threads}, {where} NUMA nodes: {choice.reason}"


def _together(plan: Plan) -> float:
    return plan.forecast.speed.tokens_per_second(SHORT_DEPTH, plan.main.capacity.slots)


def _limit(plan: Plan) -> str:
    parts = plan.forecast.speed.step_seconds(1, 1, SHORT_DEPTH)
    return max(parts, key=parts.__getitem__)


def _assumptions(plan: Plan) -> list[str]:
    """The figures that the forecast assumes, since they were neither measured nor given."""
    machine, assumed = plan.machine, []
    if machine.disturbed:
        assumed.append("the machine stays as busy as it was when it was measured")
    for device in plan.main.split.devices:
        if device.kind == "rpc":
            assumed.append(f"{device.name} is as fast as this machine")
        elif device.name not in machine.device_bandwidths:
            assumed.append(f"{device.name} reads {format_bytes(speed.ASSUMED_GPU_BANDWIDTH)}/s")
    if plan.forecast.speed.missing_bytes() and not machine.disk_bandwidth:
        assumed.append(f"the disk reads {format_bytes(speed.ASSUMED_DISK_BANDWIDTH)}/s")
    return assumed
