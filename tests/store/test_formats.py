"""What format 1 stored must open in every later release: never change the files in data/."""

import shutil
from dataclasses import replace
from pathlib import Path

from support.ggufs import write_gguf
from support.machines import GB
from tenuto.core.team import Specialist, Team
from tenuto.hardware.machine_file import read_machine
from tenuto.store import ModelEntry, Store
from tenuto.store.team_file import read_team

FORMAT_1 = Path(__file__).parents[1] / "data/format-1"


def test_records(home):
    shutil.copytree(FORMAT_1 / "models", home / "models")
    [path] = write_gguf(home / "weights" / ("0123456789abcdef" * 2) / "model.gguf")
    pulled = ModelEntry("org/Repo:Q8_0", path, "org/Repo:Q8_0")
    assert Store().find("org/repo:q8_0") == pulled
    assert Store().find("pirate") == replace(
        pulled,
        name="Pirate",
        quant="Q8_0",
        fingerprint="ab",
        system="Sé bref.",
        parameters={
            "stop": ["END"],
            "temperature": 0.5,
            "draft": "ngram",
            "cascade": {"small": ["small"], "threshold": 0.8, "plausibility": 0.1},
            "specialists": [{"model": "sums", "topic": "math", "examples": []}],
        },
        context=64,
        template="{{ messages }}",
        messages=({"role": "user", "content": "Hi"},),
        license="MIT",
        created=True,
        parent=pulled.name,
        team_file="/teams/pirate.toml",
    )


def test_a_team_file():
    cook = Specialist("cook", "food", ("Une crêpe?", "A soup?"))
    assert read_team(FORMAT_1 / "team.toml") == Team(
        ["tiny", "small", "big"],
        threshold=0.8,
        plausibility=0.05,
        draft="ngram",
        specialists=[Specialist("sums", "math"), cook],
    )


def test_a_machine_file():
    machine = read_machine(FORMAT_1 / "machine.toml")
    rates, [gpu] = machine.rates, machine.devices
    assert (machine.name, machine.vector, machine.quota) == ("Every key", "avx512", 6.5)
    assert [(node.cores, node.available_bytes) for node in machine.nodes] == [(4, 30 * GB)] * 2
    assert (machine.memory.total_bytes, machine.swap_bytes) == (64 * GB, 2 * GB)
    assert (rates.bandwidth, rates.core_bandwidth) == (50 * GB, 9 * GB)
    assert (rates.operation_seconds, machine.disk_bandwidth) == (4e-6, 0.5 * GB)
    assert (rates.arithmetic["Q4_0"], rates.arithmetic["attention"]) == (30e9, 7e9)
    assert (gpu.description, gpu.total_bytes, gpu.free_bytes) == ("A card", 12 * GB, 11 * GB)
    assert machine.device_bandwidths == {gpu.name: 290 * GB}
