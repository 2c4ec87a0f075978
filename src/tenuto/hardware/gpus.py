"""The GPUs that are plugged in, whether or not this build of llama.cpp can use them."""

from dataclasses import dataclass
from pathlib import Path

from tenuto.hardware.cgroup import ROOT, read_text

_LEAST_AMD_BYTES = 3 * 2**30  # with less of its own, it is part of the processor and no faster


@dataclass(frozen=True, slots=True)
class Card:
    description: str
    cmake_flag: str  # that builds llama.cpp for it


def installed_cards(root: Path = ROOT) -> list[Card]:
    cards = []
    for device in sorted((root / "sys/bus/pci/devices").glob("*")):
        kind, vendor = read_text(device / "class"), read_text(device / "vendor")
        memory = read_text(device / "mem_info_vram_total")
        if not kind.startswith("0x03"):  # a display controller
            continue
        if vendor == "0x10de":
            cards.append(Card(f"an NVIDIA GPU at PCI {device.name}", "-DGGML_CUDA=ON"))
        elif vendor == "0x1002" and memory.isdecimal() and int(memory) >= _LEAST_AMD_BYTES:
            cards.append(Card(f"an AMD GPU at PCI {device.name}", "-DGGML_VULKAN=ON"))
    if not cards and (root / "dev/nvidiactl").exists():  # a sandbox may hide the bus
        cards.append(Card("an NVIDIA GPU behind /dev/nvidiactl", "-DGGML_CUDA=ON"))
    return cards
