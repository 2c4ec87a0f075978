"""What costs speed before anything runs: limits, the build, idle hardware, and the model's file."""

import ctypes
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self, Unpack

from tenuto.backend import kernels, library
from tenuto.backend.devices import build_command
from tenuto.core.options import LoadChanges, LoadOptions
from tenuto.core.units import format_bytes
from tenuto.diagnose.guessing import outlook
from tenuto.hardware.device import Device
from tenuto.hardware.gpus import Card
from tenuto.hardware.machine import Machine
from tenuto.hardware.memory import Memory
from tenuto.hosting.performance.advice import bits_per_weight, format_speed, in_four_bits
from tenuto.hosting.performance.causes import Finding
from tenuto.memory.planner import Plan

_VECTOR_BITS = {"none": 0, "portable": 0, "neon": 128, "avx2": 256, "avx512": 512}
_LITTLE_MEMORY_BYTES = 2 * 10**9
_USED_SWAP_BYTES = 10**9
_TYPICAL_CARD = Device("GPU0", "", "gpu", 8 * 10**9, 8 * 10**9)
_WORTH_SAYING = 1.1


@dataclass(frozen=True, slots=True)
class Build:
    llama_vector: str  # the widest instructions that llama.cpp was compiled for
    kernels: str  # the instruction set of ours that is in use
    best_kernels: str
    problem: str | None = None  # why ours cannot be used

    @classmethod
    def installed(cls) -> Self:
        has = (
            name
            for name in ("avx512", "avx2", "neon")
            if library.function(f"ggml_cpu_has_{name}", ctypes.c_int)()
        )
        best = kernels.instruction_sets()[0]
        return cls(next(has, "none"), kernels.instruction_set(), best, kernels.attach())


def of_build(build: Build, vector: str | None, options: LoadOptions) -> Iterator[Finding]:
    """Findings about the build. llama.cpp's own instructions matter most with stock kernels."""
    stock = options.kernels == "stock" or build.problem
    if vector and _VECTOR_BITS[build.llama_vector] < min(_VECTOR_BITS[vector], 256):
        yield Finding(
            "build",
            "llama.cpp was built without this processor's vector instructions",
            f"The processor has {vector}, and the build uses {build.llama_vector}.",
            f"Build it on this machine: {build_command('-DGGML_NATIVE=ON')}",
            5 if stock or build.kernels == "portable" else 1.3,
        )
    if stock:
        repair = f"Reinstall it: {build_command()}"
        if build.best_kernels == "none":
            repair = "Install Tenuto's wheels, or build it with MinGW."
        yield Finding(
            "kernels",
            "Tenuto's kernels are not in use",
            f"They cannot be used: {build.problem}." if build.problem else "--kernels is stock.",
            repair if build.problem else "Leave --kernels out.",
            None if build.best_kernels == "portable" else 2,
        )
    elif build.kernels != build.best_kernels:
        yield Finding(
            "kernels",
            "Tenuto's kernels do not use this processor's best instructions",
            f"TENUTO_ISA asks for {build.kernels}, and the processor runs {build.best_kernels}.",
            "Unset TENUTO_ISA.",
            2 if build.kernels == "portable" else 1.2,
        )


def of_limits(machine: Machine, swapped_bytes: int, plan: Plan | None) -> Iterator[Finding]:
    memory = machine.memory
    if machine.threads < machine.cores:
        yield Finding(
            "quota",
            "A CPU quota leaves cores unused",
            f"A cgroup allows the time of {machine.quota:g} of {machine.cores} physical cores.",
            "Raise the quota (--cpus in Docker, CPUQuota in systemd).",
            _gain(plan, replace(plan.machine, quota=None), threads=None) if plan else None,
        )
    if not plan and memory.available_bytes < _LITTLE_MEMORY_BYTES:
        yield Finding(
            "memory",
            "Memory is short",
            f"{memory}. A larger model is read from the disk for every token.",
            f"{_more_memory(memory)}, or ask `tenuto plan MODEL` what fits.",
        )
    if swapped_bytes > _USED_SWAP_BYTES:
        yield Finding(
            "swap_used",
            "Memory has run out before",
            f"{format_bytes(swapped_bytes)} of {format_bytes(machine.swap_bytes)} of swap is used.",
            "If that is a model's, load it again with a lower --memory-limit.",
        )


def of_gpus(
    cards: list[Card], machine: Machine, options: LoadOptions, plan: Plan | None
) -> Iterator[Finding]:
    known = [device for device in machine.devices if device.kind == "gpu"]
    if known and (options.device == "cpu" or options.gpu_layers == 0):
        evidence = f"{known[0].description} is turned off by an option."
        fix = "Leave --device and --gpu-layers out."
    elif known and plan and not plan.main.split.devices:
        evidence = f"{known[0].description} has only {format_bytes(known[0].free_bytes)} free."
        fix = "Stop the programs that hold its memory."
    elif cards and not known:
        evidence = f"There is {cards[0].description}, and llama.cpp finds none."
        fix = (
            f"Install its driver, and build llama.cpp for it: {build_command(cards[0].cmake_flag)}"
        )
    else:
        return
    freed = tuple(replace(gpu, free_bytes=gpu.total_bytes) for gpu in known) or (_TYPICAL_CARD,)
    automatic = LoadChanges(device="auto", gpu_layers=None, tensor_split=None)
    gain = _gain(plan, replace(plan.machine, devices=freed), **automatic) if plan else None
    yield Finding("gpu", "A GPU is not used", evidence, fix, gain)


def of_guessing(plan: Plan, name: str) -> Iterator[Finding]:
    if (found := outlook(plan)) and not found.is_here:
        evidence = f"It would write the same text {found}."
        fix = f"tenuto pull {shlex.quote(name)} --draft"
        yield Finding("drafter", "No small model guesses for it", evidence, fix, found.prose_gain)


def of_model(plan: Plan) -> Iterator[Finding]:
    header, memory = plan.header, plan.machine.memory
    if plan.refusal:
        evidence, _, fix = plan.refusal.rpartition(". ")
        yield Finding("refused", "The model cannot be loaded this way", f"{evidence}.", fix)
    elif not plan.fits:
        plenty = Memory(memory.total_bytes + 4 * plan.forecast.memory_bytes, 0)
        budget = format_bytes(plan.budget_bytes)
        limited = plan.options.memory_limit is not None
        yield Finding(
            "memory",
            "The model does not fit in the memory "
            + ("cap" if memory.capped else "that it may use"),
            f"It needs {format_bytes(plan.forecast.memory_bytes)}, and may use {budget}: {memory}.",
            f"{'Raise --memory-limit' if limited else _more_memory(memory)}, or choose a smaller "
            "model, quantization or context. Swap would not help.",
            _gain(plan, replace(plan.machine, memory=plenty), memory_limit=None),
        )
    smaller = in_four_bits(plan)
    if smaller and (bits := bits_per_weight(header)) > 12:
        yield Finding(
            "unquantized",
            "The model is not quantized",
            f"It has {bits:.0f} bits for each weight, {format_bytes(header.size_bytes)} in all. In "
            f"4 bits it would write {format_speed(smaller.forecast.tokens_per_second)}.",
            "Pull it with --quant Q4_K_M, or use a 4-bit GGUF of it.",
            smaller.forecast.tokens_per_second / plan.forecast.tokens_per_second,
        )
    if plan.options.threads and (gain := _gain(plan, plan.machine, threads=None)) > _WORTH_SAYING:
        used, cores = plan.forecast.threads, plan.machine.threads
        evidence = f"--threads is {used}, and there are {cores} cores to use."
        yield Finding("few_threads", "Too few threads", evidence, "Leave --threads out.", gain)


def _more_memory(memory: Memory) -> str:
    return "Raise the cgroup's memory limit" if memory.capped else "Close other programs"


def _gain(plan: Plan, machine: Machine, **options: Unpack[LoadChanges]) -> float:
    """How many times as fast it would be on that machine, with those options."""
    better = plan.changed(machine=machine, **options)
    return max(1, better.forecast.tokens_per_second / plan.forecast.tokens_per_second)
