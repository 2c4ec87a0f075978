"""A machine as a TOML file. docs/hardware.md lists the keys."""

from dataclasses import replace
from typing import Any

from tenuto.core import checks, toml
from tenuto.core.files import StrPath
from tenuto.core.options import MAX_DEVICES
from tenuto.core.units import parse_bytes
from tenuto.hardware.device import Device
from tenuto.hardware.machine import TUNED, TYPICAL_ARITHMETIC, UNTUNED, Machine, Rates
from tenuto.hardware.memory import Memory
from tenuto.hardware.numa import Node

VERSION = 1

_KEYS = (
    "version", "name", "cores", "quota", "vector", "memory", "available", "swap", "nodes",
    "bandwidth", "core_bandwidth", "operation_microseconds", "disk_bandwidth", "arithmetic", "gpu",
)  # fmt: skip
_GPU_KEYS = ("name", "memory", "available", "bandwidth")
_USUALLY_AVAILABLE = 0.85


def read_machine(path: StrPath) -> Machine:
    with toml.reading(path, VERSION, "`tenuto plan --describe` prints an example.") as values:
        return _machine(_Table("a machine", values, _KEYS))


def describe_machine(machine: Machine) -> str:
    """The text of a machine file. Workers are left out: they are machines of their own."""
    rates = machine.rates
    lines = toml.assign(
        version=VERSION,
        name=machine.name,
        cores=machine.cores,
        quota=machine.quota,
        vector=machine.vector,
        memory=_size(machine.memory.total_bytes),
        available=_size(machine.memory.available_bytes),
        swap=_size(machine.swap_bytes),
        nodes=len(machine.nodes),
        bandwidth=_size(rates.bandwidth, "/s"),
        core_bandwidth=_size(rates.core_bandwidth, "/s"),
        operation_microseconds=round(rates.operation_seconds * 1e6, 1),
        disk_bandwidth=_size(machine.disk_bandwidth, "/s"),
    )
    lines += ["", "[arithmetic]  # billions of multiply-adds a second, on one core"]
    lines += toml.assign(
        **{kind: float(f"{rate / 1e9:.3g}") for kind, rate in rates.arithmetic.items()}
    )
    for gpu in (device for device in machine.devices if device.kind == "gpu"):
        lines += ["", "[[gpu]]"]
        lines += toml.assign(
            name=gpu.description,
            memory=_size(gpu.total_bytes),
            available=_size(gpu.free_bytes),
            bandwidth=_size(machine.device_bandwidths.get(gpu.name), "/s"),
        )
    return "\n".join(lines)


class _Table(toml.Table):
    def size(self, key: str, default: float = 0, *, least: int = 10**6) -> int:
        """A size in bytes. `least` catches a number whose unit was left out."""
        if key not in self.values:
            return int(default)
        text = str(self.values[key]).strip().lower().removesuffix("/s")
        size_bytes = parse_bytes(text) if len(text) < 40 else None
        if size_bytes is None or not least <= size_bytes < 10**18:
            unit = "GB/s" if "bandwidth" in key else "GB"
            raise checks.invalid(
                key, self.values[key], f'a size with its unit, such as "16 {unit}"'
            )
        return size_bytes

    def memory(self, usual_share: float) -> tuple[int, int]:
        total_bytes = self.size("memory")
        available_bytes = self.size("available", usual_share * total_bytes)
        if available_bytes > total_bytes:
            raise checks.invalid("available", self.values["available"], "at most the memory")
        return total_bytes, available_bytes


def _machine(table: _Table) -> Machine:
    table.require(cores=8, memory="16 GB", bandwidth="25 GB/s")
    cores = checks.integer("cores", table.values["cores"], 1, 4096)
    count = checks.integer("nodes", table.values.get("nodes", 1), 1, cores)
    vector = str(table.values.get("vector", "avx2")).lower().replace("-", "")
    checks.choice("vector", vector, tuple(TYPICAL_ARITHMETIC))
    total_bytes, available_bytes = table.memory(_USUALLY_AVAILABLE)
    gpus = _gpus(table.listed("gpu"))
    return Machine(
        name=str(table.values.get("name", "a described machine")),
        vector=vector,
        nodes=tuple(Node(n, (cores + n) // count, available_bytes // count) for n in range(count)),
        memory=Memory(total_bytes, total_bytes - available_bytes),
        rates=_rates(table, vector),
        quota=table.number("quota", 0.01, 4096),
        swap_bytes=table.size("swap", least=0),
        devices=tuple(gpus),
        device_bandwidths={gpu.name: bandwidth for gpu, bandwidth in gpus.items() if bandwidth},
        disk_bandwidth=table.size("disk_bandwidth") or None,
    )


def _rates(table: _Table, vector: str) -> Rates:
    kinds = _Table("arithmetic", table.values.get("arithmetic", {}), list(TUNED | UNTUNED))
    given = {k: 1e9 * checks.number(k, value, 1e-3, 1e4) for k, value in kinds.values.items()}
    typical = Rates.typical(vector, table.size("bandwidth"), given.get("Q4_0"))
    microseconds = table.number("operation_microseconds", 0.1, 1e5)
    return replace(
        typical,
        core_bandwidth=table.size("core_bandwidth", typical.core_bandwidth),
        arithmetic={**typical.arithmetic, **given},
        operation_seconds=microseconds / 1e6 if microseconds else typical.operation_seconds,
    )


def _gpus(entries: list[Any]) -> dict[Device, int]:
    """Each GPU with its bandwidth, which is 0 if it is not given."""
    checks.integer("the number of GPUs", len(entries), 0, MAX_DEVICES)
    gpus = {}
    for index, entry in enumerate(entries):
        table = _Table("a gpu", entry, _GPU_KEYS)
        table.require(memory="12 GB")
        name = str(table.values.get("name", "a GPU"))
        gpus[Device(f"GPU{index}", name, "gpu", *table.memory(1))] = table.size("bandwidth")
    return gpus


def _size(size_bytes: float | None, suffix: str = "") -> str | None:
    return None if size_bytes is None else f"{round(size_bytes / 1e9, 3):.12g} GB{suffix}"
