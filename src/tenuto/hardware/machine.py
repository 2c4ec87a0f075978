"""All that a plan needs to know of a computer, be it this one or one that a file describes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from tenuto.hardware.cpu import within_quota
from tenuto.hardware.device import Device
from tenuto.hardware.memory import Memory
from tenuto.hardware.numa import Node

# Each kind of arithmetic beside Q4_0 on our kernels, as on a Skylake Xeon.
TUNED = {
    "Q4_0": 1.0, "Q4_1": 0.95, "Q5_0": 0.95, "Q5_1": 0.9, "Q8_0": 0.9, "Q2_K": 0.9, "Q3_K": 0.85,
    "Q4_K": 0.95, "Q5_K": 0.9, "Q6_K": 0.85, "IQ4_NL": 0.9, "IQ4_XS": 0.9, "MXFP4": 0.95,
    "NVFP4": 0.85, "TQ2_0": 1.0, "Q1_0": 0.95, "IQ1_S": 0.95, "IQ1_M": 0.85,
    "IQ2_XXS": 0.95, "IQ2_XS": 0.85, "IQ2_S": 0.85, "IQ3_XXS": 0.95, "IQ3_S": 0.95,
    "F32": 0.45, "F16": 0.45, "BF16": 0.45,
}  # fmt: skip
UNTUNED = {
    "plain": 0.04,  # quantized weights that we have no tuned kernels for
    "float": 0.14,  # likewise
    "attention": 0.17,
    "values": 0.011,  # norms, sums and activations, by the value
    "stock_plain": 0.22,  # on llama.cpp's kernels, for which every quantized type counts as plain
    "stock_float": 0.35,
    "stock_attention": 0.05,
}
TYPICAL_ARITHMETIC = {"avx512": 70e9, "avx2": 50e9, "neon": 70e9, "none": 10e9}


@dataclass(frozen=True, slots=True)
class Rates:
    """How fast one NUMA node is. Bandwidths are in bytes a second."""

    bandwidth: float
    core_bandwidth: float
    arithmetic: Mapping[str, float]  # multiply-adds a second on one core, for each kind
    operation_seconds: float = 5e-6  # for the threads to start on a node of a graph, and to meet

    @classmethod
    def typical(cls, vector: str | None, bandwidth: float, q4_0: float | None = None) -> Self:
        """Rates for a machine that was not measured, scaled from its Q4_0 arithmetic."""
        kinds = UNTUNED if vector in (None, "none") else UNTUNED | TUNED
        q4_0 = q4_0 or TYPICAL_ARITHMETIC[vector or "none"]
        arithmetic = {kind: share * q4_0 for kind, share in kinds.items()}
        return cls(bandwidth, min(bandwidth, 10e9), arithmetic)


class TimedRun(NamedTuple):
    """How fast a model really was here, while the machine was at rest."""

    model: str
    kind: str  # "generation" or "prompt"
    ratio: float  # of its speed to what `Rates` alone predict


@dataclass(frozen=True, slots=True)
class Machine:
    name: str
    vector: str | None  # the widest instructions: a key of `TYPICAL_ARITHMETIC`
    nodes: tuple[Node, ...]  # at least one
    memory: Memory
    rates: Rates
    quota: float | None = None  # of processor time, in cores
    swap_bytes: int = 0
    devices: tuple[Device, ...] = ()
    device_bandwidths: Mapping[str, float] = field(default_factory=dict)  # where they are known
    disk_bandwidth: float | None = None
    disturbed: bool = False  # it was never at rest when it was measured, so it may be faster
    runs: tuple[TimedRun, ...] = ()

    @property
    def cores(self) -> int:
        return sum(node.cores for node in self.nodes)

    @property
    def threads(self) -> int:
        return within_quota(self.cores, self.quota)
