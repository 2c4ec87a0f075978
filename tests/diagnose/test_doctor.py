"""From recorded /proc and /sys files to findings."""

import mmap
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from support.machines import GB, allow_cpus, laptop, two_sockets, workstation, write_tree
from support.serving import eventually
from tenuto.core.errors import ModelNotFoundError
from tenuto.core.events import ignore
from tenuto.core.options import LoadOptions
from tenuto.diagnose.doctor import setup
from tenuto.diagnose.doctor.examination import examine, scale_to_gap
from tenuto.formats.header import read_header
from tenuto.hardware import numa
from tenuto.hardware.activity import Activity, Neighbour, read_counters
from tenuto.hardware.cpu import allowed_cpus, read_quota, vector_instructions
from tenuto.hardware.gpus import installed_cards
from tenuto.hardware.memory import read_memory, read_swap
from tenuto.hosting.performance.causes import Finding, Observation, find_causes
from tenuto.hosting.performance.expectation import glance
from tenuto.memory import planner

PAGES = 10**8 // mmap.PAGESIZE  # 100 MB
BOX = "sys/fs/cgroup/box"
BUILD = setup.Build("avx2", "avx2", "avx2")


def system(*, user=0, steal=0, own=0, swapped=0, reread=0, periods=0, throttled=0):
    """A container with 8 cores, a quota of 4, and a limit of 32 GB that is mostly cached files."""
    cpus = "".join(f"cpu{n} {900 + user} 0 50 7000 3 0 1 {steal} 0 0\n" for n in range(16))
    return {
        "proc/stat": f"cpu  1 2 3 4 5 6 7 8 9 10\n{cpus}intr 12345 0 1\nctxt 99",
        "proc/self/stat": f"7 (a) b) R 1 7 7 0 -1 4194304 90 0 0 0 {own} 0 0 0 20 0 1 0",
        "proc/self/cgroup": "0::/box",
        "proc/vmstat": f"pswpin {swapped}\npswpout {swapped}\nworkingset_refault_file 999",
        "proc/meminfo": "MemTotal: 65000000 kB\nMemFree: 1000000 kB\nMemAvailable: 60000000 kB\n"
        "SwapTotal: 8000000 kB\nSwapFree: 5000000 kB",
        "proc/cpuinfo": "processor\t: 0\nflags\t\t: fpu sse4_2 avx avx2 fma\nbugs\t\t: mds",
        f"{BOX}/cpu.max": "400000 100000",
        f"{BOX}/cpu.stat": f"usage_usec 5\nnr_periods {periods}\nnr_throttled {throttled}",
        f"{BOX}/memory.max": 32 * GB,
        f"{BOX}/memory.current": 21 * GB,
        f"{BOX}/memory.stat": f"inactive_file {21 * GB}\nworkingset_refault_file {reread}",
    }


@pytest.fixture
def watched(tmp_path, monkeypatch):
    """The findings about a second in which the counters grow as given."""
    allow_cpus(monkeypatch, range(8))

    def findings(threads=4, quota=True, **growth):
        before = replace(read_counters(write_tree(tmp_path, system())), seconds=0)
        after = replace(read_counters(write_tree(tmp_path, system(**growth))), seconds=1)
        machine = replace(
            laptop(),
            nodes=(numa.Node(0, 8, 32 * GB),),
            memory=read_memory(tmp_path),
            quota=read_quota(tmp_path) if quota else None,
        )
        found = find_causes(Observation(machine, after.since(before), threads, machine.nodes))
        return {finding.cause: finding for finding in found}

    return findings


def test_our_own_work_is_no_finding(watched):
    assert watched(threads=8, quota=False, user=100, own=800) == {}


def test_throttling(watched):
    finding = watched(threads=8, periods=10, throttled=9)["throttling"]
    assert "quota of 4 cores" in finding.evidence and "90%" in finding.evidence
    assert "--threads 4" in finding.fix and finding.slowdown == 2


def test_programs_that_cannot_be_seen_from_a_container(watched):
    finding = watched(threads=8, quota=False, user=100, own=600)["neighbours"]
    assert "2.0 of 8 cores" in finding.evidence and "nice" in finding.fix
    assert watched(threads=6, quota=False, user=100, own=600) == {}


def test_paging_shows_the_sum_of_the_memory(watched):
    assert watched(reread=PAGES)["paging"].evidence == (
        "100 MB a second come back from the disk, with "
        "32 GB available = 32 GB cgroup limit - 21 GB in use + 21 GB of cached files."
    )


def test_the_costliest_comes_first(watched):
    assert list(watched(swapped=2 * PAGES, reread=PAGES, steal=10)) == ["swap", "paging", "steal"]
    assert list(watched(threads=32, quota=False, reread=PAGES)) == ["paging", "threads"]


def test_remote_memory(tmp_path, monkeypatch):
    allow_cpus(monkeypatch, range(16))
    machine = replace(workstation(), nodes=numa.read_nodes(write_tree(tmp_path, two_sockets())))

    def findings(nodes, sizes):
        return find_causes(Observation(machine, Activity(1), 4, nodes, sizes))

    assert (
        "90% of the reads are remote" in findings(machine.nodes[:1], {0: GB, 1: 9 * GB})[0].evidence
    )
    assert findings(machine.nodes, {1: 9 * GB})[0].cause == "numa"
    assert findings(machine.nodes, {0: 5 * GB, 1: 5 * GB}) == []


def test_a_name_stays_text():
    activity = Activity(1, others_cores=2, neighbours=(Neighbour(5, "a\n\x1b[2J", 2),))
    assert find_causes(Observation(laptop(), activity, 4, ()))[0].evidence.isprintable()


def test_limits(tmp_path):
    root = write_tree(tmp_path, system())
    machine = replace(laptop(), quota=2, swap_bytes=read_swap(root)[0])
    quota, swap = setup.of_limits(machine, read_swap(root)[1], None)
    assert "2 of 4" in quota.evidence and "3.1 GB of 8.2 GB" in swap.evidence
    assert not list(setup.of_limits(laptop(), 0, None))


@pytest.mark.parametrize(
    ("changes", "kernels", "causes"),
    [
        ({}, "auto", []),
        ({"llama_vector": "none"}, "auto", ["build"]),
        ({"kernels": "portable"}, "auto", ["kernels"]),
        ({"problem": "their self-test failed"}, "auto", ["kernels"]),
        ({"llama_vector": "none"}, "stock", ["build", "kernels"]),
    ],
)
def test_a_build_without_the_vector_instructions(tmp_path, changes, kernels, causes):
    vector = vector_instructions(write_tree(tmp_path, system()))
    found = setup.of_build(replace(BUILD, **changes), vector, LoadOptions(kernels=kernels))
    assert [finding.cause for finding in found] == causes


def test_an_unused_gpu(tmp_path):
    bus = {"00:02.0": ("0x030000", "0x8086"), "01:00.0": ("0x030000", "0x10de")}
    bus["01:00.1"] = ("0x040300", "0x10de")  # its sound
    for slot, (kind, vendor) in bus.items():
        write_tree(tmp_path / "sys/bus/pci/devices" / slot, {"class": kind, "vendor": vendor})
    (card,) = cards = installed_cards(tmp_path)
    (finding,) = setup.of_gpus(cards, laptop(), LoadOptions(), None)
    assert "01:00.0" in card.description and "-DGGML_CUDA=ON" in finding.fix
    assert not list(setup.of_gpus(cards, workstation(), LoadOptions(), None))
    (finding,) = setup.of_gpus(cards, workstation(), LoadOptions(device="cpu"), None)
    assert "turned off" in finding.evidence


@pytest.mark.parametrize(
    ("kind", "options", "causes"),
    [
        ("Q4_0", {}, []),
        ("F16", {}, ["unquantized"]),
        ("Q4_0", {"memory_limit": "8MB"}, ["memory"]),
        ("F32", {"threads": 1}, ["unquantized", "few_threads"]),
    ],
)
def test_a_model(tiny, kind, options, causes):
    plan = planner.plan(read_header(tiny(kind=kind)), laptop(), LoadOptions(**options))
    assert [finding.cause for finding in setup.of_model(plan)] == causes


def test_a_measured_gap_is_shared_among_its_causes():
    guesses = [Finding("a", "", "", "", 4), Finding("b", "", "", "", 2)]
    assert [f.slowdown for f in scale_to_gap(guesses, 27)] == pytest.approx([9, 3])
    assert [f.slowdown for f in scale_to_gap(guesses, 0.8)] == [1, 1]
    assert scale_to_gap([], 1.5) == [] and scale_to_gap([], 5)[0].cause == "unknown"


def test_a_real_neighbour_is_seen(monkeypatch):
    """The glance is timed by the neighbour's own clock, so other programs cannot crowd it out."""
    spin = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]

    def spent():
        return sum(psutil.Process(child.pid).cpu_times()[:2])

    def sleep(seconds):
        end = spent() + seconds
        eventually(lambda: spent() >= end)

    monkeypatch.setattr("tenuto.hardware.activity.monotonic", spent)
    monkeypatch.setattr("tenuto.hosting.performance.expectation.time", SimpleNamespace(sleep=sleep))
    with subprocess.Popen(spin, stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            assert child.pid in [neighbour.pid for neighbour in glance(0.2).neighbours]
        finally:
            child.kill()


def test_a_real_run_with_too_many_threads(tiny):
    options = LoadOptions(threads=len(allowed_cpus()) + 1, context=8, device="cpu")
    diagnosis = examine(str(tiny()), options, ignore)
    assert "threads" in [finding.cause for finding in diagnosis.findings]
    assert diagnosis.tokens_per_second > 0


def test_a_model_that_cannot_load_comes_before_all_else(tiny):
    options = LoadOptions(context=2**30, kernels="stock", device="cpu")
    first = examine(str(tiny()), options, ignore).findings[0]
    assert first.cause == "refused" and first.fix.startswith("Choose a context of")


def test_it_pulls_nothing():
    with pytest.raises(ModelNotFoundError, match="not on this machine"):
        examine("smollm2:135m", LoadOptions(), ignore)
