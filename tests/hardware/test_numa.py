"""Choices on recorded topologies, and the system calls on this machine's own first node."""

import os
import sys
import threading
from dataclasses import replace

import pytest

from support.machines import GB, allow_cpus, two_sockets, write_tree
from tenuto.hardware import numa
from tenuto.hardware.cpu import cache_bytes

NUMA_MAPS = """\
55d0c0a00000 default file=/usr/bin/python3.11 mapped=256 N0=256 kernelpagesize_kB=4
7f0000000000 default anon=786176 dirty=786176 N0=261888 N1=524288 kernelpagesize_kB=4
7f4000000000 default file=/anon_hugepage\\040(deleted) huge anon=512 N1=512 kernelpagesize_kB=2048
7ffd00000000 default stack"""


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        allow_cpus(patch, range(16))
        return numa.read_nodes(write_tree(tmp_path, two_sockets()))


@pytest.fixture
def own_node():
    """With one of its processors, so that a change of affinity shows."""
    if sys.platform != "linux" or not (found := numa.read_nodes()):
        pytest.skip("needs a kernel with NUMA")
    with numa.applied(numa.Choice("interleave", found, "")):
        if not numa.memory_policy()[0]:
            pytest.skip("this container forbids memory policies")
    return replace(found[0], cpus=frozenset([min(found[0].cpus)]))


def test_nodes_have_physical_cores_and_count_cached_files_as_free(nodes):
    assert [(n.number, n.cores, round(n.available_bytes / GB)) for n in nodes] == [
        (0, 4, 120),
        (1, 4, 60),
    ]
    assert nodes[1].cpus == {4, 5, 6, 7, 12, 13, 14, 15}


def test_nodes_that_we_may_not_use_are_left_out(tmp_path, monkeypatch):
    allow_cpus(monkeypatch, [4, 5, 12])
    root = write_tree(tmp_path, two_sockets())
    assert [(node.number, node.cores) for node in numa.read_nodes(root)] == [(1, 2)]
    assert cache_bytes(root) == 35840 * 1024
    allow_cpus(monkeypatch, range(16))
    assert cache_bytes(root) == 2 * 35840 * 1024
    write_tree(root, {"proc/self/status": "Mems_allowed_list:\t0"})
    assert [node.number for node in numa.read_nodes(root)] == [0]
    assert numa.read_nodes(tmp_path / "no such system") == ()


@pytest.mark.parametrize(
    ("wish", "needed_gb", "policies"),
    [
        ("auto", 45, ["isolate", "interleave"]),
        ("auto", 130, ["interleave"]),  # fits the host, and no node
        ("isolate", 130, ["interleave"]),
        ("isolate", 45, ["isolate"]),
        ("interleave", 45, ["interleave"]),
        ("off", 45, ["off"]),
    ],
)
def test_a_node_is_budgeted_before_it_is_chosen(nodes, wish, needed_gb, policies):
    choices = numa.choices(nodes, wish, needed_gb * GB, needed_gb * GB)
    assert [choice.policy for choice in choices] == policies
    assert all(c.nodes == (nodes[:1] if c.policy == "isolate" else nodes) for c in choices)


def test_pages_may_spill_if_the_pool_can_outgrow_the_node(nodes):
    assert numa.choices(nodes, "isolate", 45 * GB, 50 * GB)[0].strict
    assert not numa.choices(nodes, "isolate", 45 * GB, 110 * GB)[0].strict
    assert numa.choices(nodes[:1], "interleave", GB, GB)[0].policy == "off"


def test_the_remote_share(tmp_path, nodes):
    sizes = numa.resident_bytes(7, write_tree(tmp_path, {"proc/7/numa_maps": NUMA_MAPS}))
    assert sizes == {0: 2**30, 1: 3 * 2**30}
    assert (numa.remote_share(sizes, nodes[:1]), numa.remote_share(sizes, nodes)) == (0.75, 0.5)
    assert numa.misplaced_share(sizes, nodes) == 0.25
    assert numa.misplaced_share({0: 5, 1: 5}, nodes) == numa.misplaced_share({0: 5}, nodes[:1]) == 0


@pytest.mark.parametrize(
    ("policy", "strict", "mode"),
    [("isolate", False, 1), ("isolate", True, 2), ("interleave", 0, 3)],
)
def test_a_thread_started_inside_stays_placed_and_the_caller_does_not(
    own_node, policy, strict, mode
):
    def place():
        return numa.memory_policy(), os.sched_getaffinity(0)

    before, seen, left = place(), [], threading.Event()
    with numa.applied(numa.Choice(policy, (own_node,), "", strict)):
        thread = threading.Thread(target=lambda: left.wait() and seen.append(place()))
        thread.start()
    left.set()
    thread.join()
    assert seen == [((mode, {own_node.number}), own_node.cpus)]
    assert place() == before


def test_a_policy_that_the_system_refuses_is_no_error(own_node):
    absent = numa.Node(900, 1, GB, frozenset([900]))
    with numa.applied(numa.Choice("isolate", (absent,), "", strict=True)):
        assert numa.memory_policy()[0] == 0


def test_only_misplaced_cached_pages_are_dropped(own_node, tmp_path, monkeypatch):
    path, dropped = tmp_path / "weights", []
    path.write_bytes(bytes(2**22))
    monkeypatch.delattr(os, "RWF_NOWAIT", raising=False)  # as in conda's Python
    with path.open("rb") as file:
        try:
            (here,) = numa._sample_cache(file.fileno())
        except ValueError:
            pytest.skip("this file system cannot say what is cached")
    monkeypatch.setattr(os, "posix_fadvise", lambda *arguments: dropped.append(arguments[-1]))
    numa.drop_misplaced_cache(path, numa.Choice("isolate", (replace(own_node, number=here),), ""))
    assert not dropped
    numa.drop_misplaced_cache(path, numa.Choice("isolate", (replace(own_node, number=99),), ""))
    assert dropped == [os.POSIX_FADV_DONTNEED]
