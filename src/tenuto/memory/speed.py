"""The time of one step, from what it reads, multiplies and waits for. Nothing is fitted to a model.

a matrix     the longer of reading it and multiplying by it; only the experts that are chosen
attention    reading the cells, and multiplying by them
a layer      a fixed wait for each of its operations, and light work for each of its values
the disk     the share of the weights that memory cannot hold
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tenuto.core.model import Capacity
from tenuto.engine.runner import STEP_MS
from tenuto.engine.scheduler import step_tokens
from tenuto.formats.header import TENSOR_TYPES, Header
from tenuto.hardware.device import Device
from tenuto.hardware.machine import TUNED, UNTUNED, Machine
from tenuto.hardware.numa import Choice
from tenuto.memory.packing import WIDENED_BYTES
from tenuto.memory.placement import Placement, Split
from tenuto.memory.sizes import EXPERTS
from tenuto.memory.state_size import StateSize, count

PROMPT_TOKENS = 512
ASSUMED_GPU_BANDWIDTH = 250e9
ASSUMED_DISK_BANDWIDTH = 1e9

# Assumed, for hardware that is not measured.
_INTERLEAVED_SHARE = 0.65  # of all nodes' bandwidth, when most reads cross a link between them
_DIVIDED_SHARE = 0.85  # when each node has its own rows, as with our kernels
_WAIT_ACROSS_NODES = 3  # times as long as within one
_GPU_PRODUCTS_PER_BYTE = 25  # its multiply-adds a second, by its bandwidth
_GPU_OPERATION_SECONDS = 5e-6
_HANDOVER_SECONDS = {"gpu": 50e-6, "rpc": 1e-3}

# Operations that have no weights: rotations, cache writes, sums, routing, gates.
_LAYER_OPERATIONS, _ROUTING_OPERATIONS, _RECURRENT_OPERATIONS = 8, 8, 16
UNPACKING_COLUMNS = 1.5  # unpacking a weight costs as much as multiplying it by so many tokens
_PACKING_COLUMNS = 8  # packing a mapped weight as it is used costs as much as so many tokens
_WIDENING_COLUMNS = 14  # likewise
_STATE_PASSES = 2  # over a recurrent state: a read and a write
_ENGINE_SECONDS, _LOGIT_SECONDS = 3e-4, 3e-9  # our Python for a token, and sampling from a logit

_PACKED = Placement("any")
_EXPERT = re.compile(rf"blk\.\d+\.{EXPERTS}")
_LOOKED_UP = re.compile(r"(per_layer_)?token_embd|position_embd|token_types|blk\.\d+\.nextn")
_FLOATS = ("F32", "F16", "BF16")


@dataclass(frozen=True, slots=True)
class Computer:
    """The CPU's threads together, or one device."""

    bandwidth: float
    arithmetic: Mapping[str, float]  # a type that is here has tuned kernels
    operation_seconds: float


def cpu_computer(machine: Machine, choice: Choice, threads: int, *, ours: bool) -> Computer:
    """More threads than cores are no faster. How much slower they are is for the doctor."""
    rates, nodes = machine.rates, len(choice.nodes)
    cores = min(threads, choice.cores, machine.quota or threads)
    share = _DIVIDED_SHARE if ours else _INTERLEAVED_SHARE
    together = max(1, nodes * share) if choice.policy == "interleave" else 1
    arithmetic = {kind: cores * rate for kind, rate in rates.arithmetic.items()}
    stock = {kind: arithmetic.get(f"stock_{kind}", arithmetic[kind]) for kind in UNTUNED}
    return Computer(
        min(together * rates.bandwidth, cores * rates.core_bandwidth),
        arithmetic if ours else stock,
        rates.operation_seconds * (_WAIT_ACROSS_NODES if nodes > 1 else 1),
    )


def device_computer(machine: Machine, device: Device, cpu: Computer) -> Computer:
    """A worker is taken to be as fast as this machine."""
    if device.kind == "rpc":
        return cpu
    bandwidth = machine.device_bandwidths.get(device.name, ASSUMED_GPU_BANDWIDTH)
    arithmetic = dict.fromkeys([*TUNED, *UNTUNED], _GPU_PRODUCTS_PER_BYTE * bandwidth)
    return Computer(bandwidth, arithmetic | {"values": bandwidth / 8}, _GPU_OPERATION_SECONDS)


class _Matrices(NamedTuple):
    """Those that a step treats alike."""

    device: str | None
    type: int
    used_share: float  # by one token: less than all of the experts
    is_output: bool


class StepWork:
    """What the steps of one model consist of, and where each part runs."""

    def __init__(self, header: Header, state: StateSize, split: Split) -> None:
        self.state, self.split = state, split
        self.weights: Counter[_Matrices] = Counter()
        self.operations: Counter[str | None] = Counter()
        self.values: Counter[str | None] = Counter()  # that enter and leave a token's products
        self.vocabulary = 0
        self._add_tensors(header)
        for device in split.layers:
            self.operations[device] += _LAYER_OPERATIONS

    @property
    def active_bytes(self) -> int:
        """Of the weights that one token reads."""
        return round(sum(_bytes(kind, n) * kind.used_share for kind, n in self.weights.items()))

    @property
    def expert_bytes(self) -> int:
        return round(sum(_bytes(k, n) for k, n in self.weights.items() if k.used_share < 1))

    def _add_tensors(self, header: Header) -> None:
        names = {tensor.name for tensor in header.tensors}
        output = "output.weight" if "output.weight" in names else "token_embd.weight"
        chosen = count(header, "expert_used_count") or 1
        for tensor in header.tensors:
            is_output = tensor.name == output
            if _LOOKED_UP.match(tensor.name) and not is_output:
                continue
            device = self.split.output if is_output else self.split.device_of(tensor.name)
            self.operations[device] += 1
            if ".ffn_gate_inp.weight" in tensor.name:
                self.operations[device] += _ROUTING_OPERATIONS + chosen
            self.operations[device] += _RECURRENT_OPERATIONS * (".ssm_out.w" in tensor.name)
            if len(tensor.shape) < 2:
                continue
            self.operations[device] += 1  # a product first waits for its stream of weights to start
            matrices = max(math.prod(tensor.shape[2:]), 1)
            used = min(chosen, matrices) if _EXPERT.match(tensor.name) else matrices
            kind = _Matrices(device, tensor.type, used / matrices, is_output)
            self.weights[kind] += math.prod(tensor.shape)
            if is_output:
                self.vocabulary = tensor.shape[1]
            else:
                self.values[device] += used * sum(tensor.shape[:2])


@dataclass(frozen=True, slots=True)
class SpeedModel:
    """A model's work on the computers that share it."""

    work: StepWork
    computers: Mapping[str | None, Computer]
    cached_bytes: float = math.inf  # of the CPU's weights, what memory can hold
    disk_bandwidth: float = ASSUMED_DISK_BANDWIDTH
    placement: Placement = _PACKED
    generation_correction: float = 1  # what real runs had, over what was predicted for them
    prompt_correction: float = 1

    def tokens_per_second(self, depth: float, conversations: int = 1) -> float:
        """Of all the conversations together, when each has `depth` tokens."""
        parts = self.step_seconds(conversations, conversations, depth)
        return self.generation_correction * conversations / sum(parts.values())

    def prompt_tokens_per_second(self, length: int = PROMPT_TOKENS) -> float:
        return 1 / self._prompt_token_seconds(self.prompt_step_tokens(length), length)

    def prompt_step_tokens(self, length: int) -> int:
        """The engine cuts a prompt into steps of bounded time, and each reads the weights again."""
        most = tokens = min(length, Capacity(0, 0).step_tokens)
        for _ in range(0 if self.placement.mapped else 4):  # each is sized by the one before
            nanoseconds = round(1e9 * self._prompt_token_seconds(tokens, length))
            tokens = step_tokens(nanoseconds, STEP_MS, 0, most)
        return tokens

    def step_seconds(
        self, tokens: int, conversations: int, depth: float, *, prompt: bool = False
    ) -> dict[str, float]:
        """By what takes them."""
        outputs = 0 if prompt else tokens
        return {
            "weights": sum(
                self._product_seconds(kind, outputs if kind.is_output else tokens)
                for kind in self.work.weights
            ),
            "attention": self._state_seconds(tokens, conversations, depth),
            "overhead": self._light_seconds(tokens)
            + self._handover_seconds()
            + outputs * self.sampling_seconds,
            "disk": self.missing_bytes(tokens) / self.disk_bandwidth,
        }

    @property
    def sampling_seconds(self) -> float:
        """For each token, between two steps."""
        return _ENGINE_SECONDS + _LOGIT_SECONDS * self.work.vocabulary

    def missing_bytes(self, tokens: int = 1) -> float:
        """What a step reads from the disk. Memory goes first to what every token needs."""
        left_bytes, missing_bytes = self.cached_bytes, 0.0
        by_use: dict[float, float] = {}
        for kind, weights in self.work.weights.items():
            if kind.device is None:
                by_use[kind.used_share] = by_use.get(kind.used_share, 0) + _bytes(kind, weights)
        for used_share, size_bytes in sorted(by_use.items(), reverse=True):
            missing_bytes += max(0, size_bytes - left_bytes) * _touched(used_share, tokens)
            left_bytes = max(0, left_bytes - size_bytes)
        return missing_bytes

    def _prompt_token_seconds(self, tokens: int, length: int) -> float:
        parts = self.step_seconds(tokens, 1, length / 2, prompt=True)
        return sum(parts.values()) / tokens / self.prompt_correction

    def _product_seconds(self, kind: _Matrices, tokens: int) -> float:
        computer, weights = self.computers[kind.device], self.work.weights[kind]
        touched, name = _touched(kind.used_share, tokens), TENSOR_TYPES[kind.type].name
        reading = touched * _bytes(kind, weights) / computer.bandwidth
        products = weights * kind.used_share * tokens
        rates = computer.arithmetic
        if name not in rates:
            return reading + products / rates["float" if name in _FLOATS else "plain"]
        placement, columns = self.placement, UNPACKING_COLUMNS
        is_packed = placement.packs and not (placement.mapped and kind.used_share < 1)
        if kind.device is None and name in WIDENED_BYTES:
            if placement.widens:
                reading *= WIDENED_BYTES[name] / TENSOR_TYPES[kind.type].block_bytes
            else:
                columns += _WIDENING_COLUMNS
        elif kind.device is None and not is_packed:
            columns += _PACKING_COLUMNS
        multiplying = (products + columns * touched * weights) / rates[name]
        return max(reading, multiplying)  # tuned kernels fetch as they multiply

    def _state_seconds(self, tokens: int, conversations: int, depth: float) -> float:
        state, seconds = self.work.state, 0.0
        cells = state.seen_cells(depth)
        for device, share in self.work.split.shares.items():
            computer = self.computers[device]
            read_bytes = cells * share.cell_bytes + _STATE_PASSES * share.slot_bytes
            products = cells * state.cell_products * share.cell_bytes / max(state.cell_bytes, 1)
            products += share.slot_bytes  # four for each of its floats
            seconds += conversations * read_bytes / computer.bandwidth
            seconds += tokens * products / computer.arithmetic["attention"]
        return seconds

    def _light_seconds(self, tokens: int) -> float:
        return sum(
            self.work.operations[device] * computer.operation_seconds
            + tokens * self.work.values[device] / computer.arithmetic["values"]
            for device, computer in self.computers.items()
        )

    def _handover_seconds(self) -> float:
        """To each device and back, and again for every layer whose experts are on the CPU."""
        split = self.work.split
        return sum(
            2 * (1 + split.layers[: split.cpu_experts].count(d.name)) * _HANDOVER_SECONDS[d.kind]
            for d in split.devices
        )


def _touched(used_share: float, tokens: int) -> float:
    """The share of the experts that at least one of the tokens chooses."""
    return 1 - (1 - used_share) ** tokens


def _bytes(kind: _Matrices, weights: int) -> float:
    _, block_weights, block_bytes = TENSOR_TYPES[kind.type]
    return weights * block_bytes / block_weights
