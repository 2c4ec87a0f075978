"""Divides a model between the CPU and other devices, from its header alone.

    embeddings | layer 0, layer 1 ...           ... last layer | output
        CPU    |   CPU   |   first device   |   ...   |   last device

That is the shape that libllama allows. A layer's KV lies with the layer. The experts of the first
`cpu_experts` layers stay on the CPU, wherever the rest of those layers goes.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from tenuto.core.errors import SettingsError
from tenuto.core.options import Kernels, LoadOptions
from tenuto.core.units import format_bytes
from tenuto.formats.header import Header
from tenuto.hardware.device import Device
from tenuto.memory.attention import MASK_BYTES
from tenuto.memory.sizes import EXPERTS, scratch_bytes

_LAYER = re.compile(rf"blk\.(\d+)\.(?P<expert>{EXPERTS})?")
_OUTPUT = re.compile(r"output|cls")
_RECURRENT = re.compile(r"ssm_|shortconv|time_mix")
_MOST_LAYERS = 512  # libllama's limit


@dataclass(frozen=True, slots=True)
class MemoryUse:
    """Of RAM or of a device."""

    weights_bytes: int
    kv_bytes: int
    scratch_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.kv_bytes + self.scratch_bytes


@dataclass(frozen=True, slots=True)
class Share(MemoryUse):
    """What one device, or the CPU, holds. `kv_bytes` is for one conversation's full context."""

    cell_bytes: int  # its part of each token's state
    slot_bytes: int  # its part of each conversation's recurrent state
    step_bytes: int  # the scratch memory that does not grow with the pool

    @property
    def pool_cell_bytes(self) -> int:
        """What one more cell in a device's pool costs, with the scratch memory that it brings."""
        return self.cell_bytes + MASK_BYTES


@dataclass(frozen=True, slots=True)
class Layout:
    """Devices go by their names, and None is the CPU."""

    layers: tuple[str | None, ...]  # where each layer and its KV lie
    output: str | None
    cpu_experts: int

    def device_of(self, tensor_name: str) -> str | None:
        """Embeddings are on the CPU. If they serve as the output too, `output` has a copy."""
        if layer := _LAYER.match(tensor_name):
            index = int(layer[1])
            stays = index >= len(self.layers) or (layer["expert"] and index < self.cpu_experts)
            return None if stays else self.layers[index]
        return self.output if _OUTPUT.match(tensor_name) else None

    def left_on_cpu(self, header: Header) -> Header:
        if not (self.output or any(self.layers)):
            return header
        tensors = tuple(t for t in header.tensors if self.device_of(t.name) is None)
        return replace(header, tensors=tensors)


@dataclass(frozen=True, slots=True)
class Split(Layout):
    devices: tuple[Device, ...]  # those that hold something, in the order of their layers
    shares: Mapping[str | None, Share]

    @property
    def overfull(self) -> Device | None:
        """A device that the user's options give more than it can hold."""
        full = (d for d in self.devices if self.shares[d.name].total_bytes > d.usable_bytes)
        return next(full, None)

    @property
    def description(self) -> str:
        if not self.devices:
            return "everything on the CPU"
        parts = [
            f"{_layers(self.layers.count(device.name))}"
            f"{' and the output' * (device.name == self.output)} on {device.name} "
            f"({device.description}, {format_bytes(self.shares[device.name].total_bytes)})"
            for device in self.devices
        ]
        whole = self.layers.count(None)
        rest = [_layers(whole)] if whole else []
        if self.cpu_experts > whole:
            rest.append(f"the experts of {_layers(self.cpu_experts - whole)}")
        if rest:
            size = format_bytes(self.shares[None].total_bytes)
            parts.append(f"{' and '.join(rest)} on the CPU ({size})")
        return "; ".join(parts)


@dataclass(frozen=True, slots=True)
class Placement:
    """How the weights are loaded, and whose kernels compute with them."""

    instruction_set: str | None = None  # of our kernels; None for llama.cpp's own
    mapped: bool = False  # the weights stay in a read-only mapping of the file, as they are
    layout: Layout | None = None  # if any of the model is not on the CPU
    keeps_shared: bool = False  # though mapped, all but the experts are packed and stay in memory
    widens: bool = False  # IQ weights are packed too, which makes them larger
    with_head: bool = False  # the file's MTP head is loaded too

    @property
    def reads_file(self) -> bool:
        """Whether steps read the file's cached pages, as llama.cpp's own kernels always may."""
        return self.mapped or not self.instruction_set

    @property
    def kernels(self) -> Kernels:
        """Whose kernels these are, as a saved generation names them."""
        return "exact" if self.instruction_set else "stock"

    @property
    def packs(self) -> bool:
        """Whether the weights that every token reads are repacked for our kernels at the load."""
        return bool(self.instruction_set) and (self.keeps_shared or not self.mapped)

    @property
    def build(self) -> str:
        """What of it decides the bits in a KV cell. Devices promise none, so they are all alike."""
        kernel_set = self.instruction_set or f"stock{', mapped' * self.mapped}"
        return "on devices" if self.layout else kernel_set

    @property
    def layer_counts(self) -> Counter[str]:
        """Of each device, in order. The output is a layer too."""
        names = (*self.layout.layers, self.layout.output) if self.layout else ()
        return Counter(filter(None, names))


def place(
    header: Header,
    devices: Sequence[Device],
    options: LoadOptions,
    cell_bytes: int,
    context: int,
    slot_bytes: int = 0,
) -> Split:
    """The first of these that fits, as far as the options leave it open: everything on the
    devices; all but some layers' experts; only the last layers. If none does, see `overfull`."""
    model = _Model(header, cell_bytes, slot_bytes, context)
    devices = [d for d in devices if options.device != "cpu" or d.kind == "rpc"]
    _check(options, devices)
    for first, cpu_experts in _candidates(model, devices, options):
        if options.tensor_split:
            names = _by_proportion(model.layer_count + 1 - first, devices, options.tensor_split)
        else:
            names = _by_room(model, first, cpu_experts, devices)
        split = model.split([None] * first + names, cpu_experts, devices)
        if not split.overfull:
            break
    return split


@dataclass(slots=True)
class _Layer:
    shared_bytes: int = 0
    expert_bytes: int = 0
    cell_bytes: int = 0
    slot_bytes: int = 0


class _Model:
    """The sizes of each layer, and last those of the output."""

    def __init__(self, header: Header, cell_bytes: int, slot_bytes: int, context: int) -> None:
        count = header.get("block_count")
        self.layer_count = max(0, min(count, _MOST_LAYERS)) if isinstance(count, int) else 0
        self.layers = [_Layer() for _ in range(self.layer_count + 1)]
        self.context, self.input_bytes = context, 0
        self.scratch_bytes = scratch_bytes(header)
        self.device_scratch_bytes = self.scratch_bytes + context * MASK_BYTES
        self._add_weights(header)
        self._add_state(header, cell_bytes, slot_bytes)
        self.has_experts = any(layer.expert_bytes for layer in self.layers)

    def _add_weights(self, header: Header) -> None:
        for tensor in header.tensors:
            layer = _LAYER.match(tensor.name)
            if not layer or int(layer[1]) >= self.layer_count:
                if _OUTPUT.match(tensor.name):
                    self.layers[-1].shared_bytes += tensor.size_bytes
                else:
                    self.input_bytes += tensor.size_bytes
            elif layer["expert"]:
                self.layers[int(layer[1])].expert_bytes += tensor.size_bytes
            else:
                self.layers[int(layer[1])].shared_bytes += tensor.size_bytes
        sizes = {tensor.name: tensor.size_bytes for tensor in header.tensors}
        self.tied_bytes = 0 if "output.weight" in sizes else sizes.get("token_embd.weight", 0)

    def _add_state(self, header: Header, cell_bytes: int, slot_bytes: int) -> None:
        """In even parts: cells to the layers that attend, and slots to the recurrent ones."""
        every = set(range(self.layer_count)) or {0}
        matches = (_LAYER.match(t.name) for t in header.tensors if _RECURRENT.search(t.name))
        recurrent = every & {int(match[1]) for match in matches if match}
        for index in (attending := every - recurrent or every):
            self.layers[index].cell_bytes = -(-cell_bytes // len(attending))
        for index in (stateful := recurrent or every):
            self.layers[index].slot_bytes = -(-slot_bytes // len(stateful))

    def device_bytes(self, index: int, cpu_experts: int) -> int:
        """What a layer takes on a device, with one conversation's state."""
        layer = self.layers[index]
        weights_bytes = layer.shared_bytes + layer.expert_bytes * (index >= cpu_experts)
        copy_bytes = self.tied_bytes * (index == self.layer_count)
        return weights_bytes + copy_bytes + layer.cell_bytes * self.context + layer.slot_bytes

    def split(self, names: list[str | None], cpu_experts: int, devices: Sequence[Device]) -> Split:
        used = tuple(device for device in devices if device.name in names)
        weights = dict.fromkeys([None, *names], 0) | {None: self.input_bytes}
        weights[names[-1]] += self.tied_bytes * (names[-1] is not None)
        for index, (name, layer) in enumerate(zip(names, self.layers, strict=True)):
            weights[name] += layer.shared_bytes
            weights[None if index < cpu_experts else name] += layer.expert_bytes
        shares = {}
        for name, weights_bytes in weights.items():
            held = [layer for at, layer in zip(names, self.layers, strict=True) if at == name]
            cell, slot = sum(x.cell_bytes for x in held), sum(x.slot_bytes for x in held)
            scratch = self.scratch_bytes if name is None else self.device_scratch_bytes
            kv_bytes = cell * self.context + slot
            shares[name] = Share(weights_bytes, kv_bytes, scratch, cell, slot, self.scratch_bytes)
        return Split(tuple(names[:-1]), names[-1], cpu_experts if used else 0, used, shares)


def _check(options: LoadOptions, devices: Sequence[Device]) -> None:
    if options.tensor_split and len(options.tensor_split) != len(devices):
        found = ", ".join(device.name for device in devices) or "none"
        raise SettingsError(
            f"--tensor-split needs one number for each device, and has {len(options.tensor_split)}."
            f" The devices are: {found}."
        )


def _candidates(
    model: _Model, devices: Sequence[Device], options: LoadOptions
) -> Iterator[tuple[int, int]]:
    """The first layer on a device, and `cpu_experts`. Fastest first."""
    count = model.layer_count
    if not devices:
        yield count + 1, 0
        return
    if options.cpu_moe is not None:
        least = most = count if options.cpu_moe is True else min(options.cpu_moe, count)
    else:  # away from their layers, experts would cost a worker two messages for each
        least, most = 0, count * all(device.kind == "gpu" for device in devices)
    if not model.has_experts:
        least = most = 0
    first = 0 if options.gpu_layers is None else max(0, count + 1 - options.gpu_layers)
    yield from ((first, cpu_experts) for cpu_experts in range(least, most + 1))
    if options.gpu_layers is None:
        yield from ((first, most) for first in range(1, count + 2))


def _by_proportion(
    count: int, devices: Sequence[Device], proportions: Sequence[float]
) -> list[str | None]:
    """As libllama reads --tensor-split: shares of the number of layers."""
    ends = [total / sum(proportions) for total in accumulate(proportions)]
    return [devices[bisect_right(ends, index / count)].name for index in range(count)]


def _by_room(
    model: _Model, first: int, cpu_experts: int, devices: Sequence[Device]
) -> list[str | None]:
    """Fills all devices about equally far, which leaves the KV pool the most room to grow."""
    sizes = [model.device_bytes(i, cpu_experts) for i in range(first, model.layer_count + 1)]
    rooms = [max(0, d.usable_bytes - model.device_scratch_bytes) for d in devices]
    names: list[str | None] = []
    left_bytes = sum(sizes)
    for at in reversed(range(len(devices))):
        room, other_room = rooms[at], sum(rooms[:at])
        wanted = left_bytes * room // max(room + other_room, 1)
        taken = 0
        while sizes and (
            at == 0
            or (
                taken + sizes[-1] <= room
                and (taken + sizes[-1] // 2 <= wanted or left_bytes - taken > other_room)
            )
        ):
            taken += sizes.pop()
            names.insert(0, devices[at].name)
        left_bytes -= taken
    return names


def _layers(count: int) -> str:
    return f"{count} layer{'s' * (count != 1)}"
