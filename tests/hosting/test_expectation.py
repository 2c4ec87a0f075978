"""The machine's measured rates, and what a load does with them."""

from dataclasses import replace

import pytest

from support.machines import GB, laptop
from tenuto.backend import kernels
from tenuto.core.options import LoadOptions
from tenuto.formats.header import read_header
from tenuto.hardware import numa
from tenuto.hardware.activity import Activity, Neighbour
from tenuto.hardware.machine import UNTUNED
from tenuto.hardware.memory import Memory
from tenuto.hosting.performance import expectation as expecting
from tenuto.hosting.performance import microbenchmark, this_machine
from tenuto.memory import planner
from tenuto.memory.forecast import SHORT_DEPTH
from tenuto.memory.profile import estimate


def rates(gigabytes):
    return replace(laptop().rates, bandwidth=gigabytes * GB, core_bandwidth=gigabytes * GB)


def machine(**arguments):
    return this_machine.measured(this_machine.read_this_machine(), **arguments)


def bandwidth(**arguments):
    return machine(**arguments).rates.bandwidth / GB


@pytest.fixture
def expect(samples, monkeypatch):
    """With its notices, on a machine that has memory to spare."""
    monkeypatch.setattr(this_machine, "read_memory", lambda: Memory(64 * GB, 0))

    def expect(header, **options):
        options, notices = this_machine.respecting(LoadOptions(context=512, **options)), []
        here = this_machine.read_this_machine()
        profile = estimate(header, here, options)
        plan = planner.plan(profile, expecting.measured_for(profile, here), options)
        expectation = expecting.expect(plan, notices.append)
        return expectation, [notice.text for notice in notices]

    return expect


def test_the_microbenchmark_times_every_kind_of_arithmetic():
    measured = microbenchmark.measure(1, 1)
    tuned = {"Q4_0", "Q4_K", "Q8_0"} if kernels.instruction_set() != "portable" else set()
    assert measured.arithmetic.keys() >= tuned | UNTUNED.keys()
    assert this_machine._is_sound(measured)


def test_a_measurement_is_remembered_and_one_outlier_is_outvoted(samples):
    samples += [(rates(20), True), (rates(22), True), (rates(9), True)]
    assert (bandwidth(), bandwidth(), len(samples)) == (20, 20, 2)
    assert (bandwidth(fresh_seconds=0), bandwidth(fresh_seconds=0)) == (21, 20)


def test_a_busy_moment_does_not_last(samples, monkeypatch):
    samples += [(rates(3), False), (rates(20), True), *[(rates(4), False)] * 9]
    assert machine().disturbed and bandwidth() == 3
    an_hour_on = this_machine.time.time() + 3600
    monkeypatch.setattr(this_machine.time, "time", lambda: an_hour_on)
    assert bandwidth() == 20
    assert [bandwidth(fresh_seconds=0) for _ in range(9)] == [20] * 9 and not samples


def test_threads_that_lose_their_cores_do_not_make_every_model_look_slow(monkeypatch):
    def measure(threads, _):
        crawling = dict.fromkeys(UNTUNED, 1e6)
        return (
            replace(rates(12), arithmetic=crawling, operation_seconds=1e-3) if threads > 1 else one
        )

    one = rates(9)
    monkeypatch.setattr(microbenchmark, "measure", measure)
    sample = this_machine._measure(4, 64 * GB)
    assert (sample.rates, sample.quiet) == (replace(one, bandwidth=12 * GB), False)


@pytest.mark.parametrize("text", ["", "[1]", '[{"rates": {}}]', "zeros"])
def test_a_damaged_memo_is_measured_again(samples, home, monkeypatch, text):
    monkeypatch.setattr("tenuto.core.memo.home", lambda: home)
    samples += [(rates(20), True), (rates(30), True)]
    bandwidth()
    (memo,) = (home / "memos").iterdir()
    memo.write_text(memo.read_text().replace(str(20 * GB), "0") if text == "zeros" else text)
    assert bandwidth() == 30


def test_only_a_slow_run_is_announced(expect, shape, samples):
    samples += [(rates(20), True)]
    expectation, (warning,) = expect(shape("llama-2-13b"))
    assert expectation.plan.forecast.tokens_per_second < 20 / 7.2 and "This will be slow" in warning
    assert (
        expect(replace(shape("phi-3.5-mini"), tensors=shape("phi-3.5-mini").tensors[:30]))[1] == []
    )


def test_a_tiny_model_costs_no_measurement_and_is_held_to_nothing(expect, tiny, samples):
    samples += [(rates(20), True)]
    expectation, notices = expect(read_header(tiny()))
    assert samples and not notices and not expecting.falls_short(expectation, 0.01, SHORT_DEPTH)


def test_a_shortfall_names_its_likely_cause(expect, shape, monkeypatch):
    expectation, _ = expect(shape("phi-3.5-mini"))
    busy = Activity(1, others_cores=500, neighbours=(Neighbour(42, "ffmpeg", 500),))
    monkeypatch.setattr(expecting, "glance", lambda _: busy)
    monkeypatch.setattr(expecting, "read_counters", lambda: expectation.counters)  # none has grown
    planned = expectation.plan.forecast.tokens_per_second
    assert not expecting.falls_short(expectation, 0.7 * planned, SHORT_DEPTH)
    assert not expecting.falls_short(expectation, 0, SHORT_DEPTH)  # nothing was timed
    slow = 0.3 * planned
    assert expecting.falls_short(expectation, slow, SHORT_DEPTH)
    assert "'ffmpeg' (pid 42" in expecting.shortfall(expectation, slow, SHORT_DEPTH).text
    assert not expecting.falls_short(expectation, slow, depth=100_000)


def test_reading_the_file_at_the_load_is_not_paging(expect, shape):
    packed, rereading = expect(shape("phi-3.5-mini"))[0].plan, Activity(1, reread_bytes=GB)
    mapped = packed.changed(memory_limit="1GB")
    assert [expecting.observe(f, rereading).activity.reread_bytes for f in (packed, mapped)] == [
        0,
        GB,
    ]


def test_a_load_is_placed_as_forecast(expect, shape, monkeypatch):
    nodes = tuple(numa.Node(n, 3, 4 * GB, frozenset([900 + n])) for n in (900, 901))
    monkeypatch.setattr(numa, "read_nodes", lambda: nodes)
    monkeypatch.setattr(this_machine.cpu, "read_quota", lambda: None)
    expectation, notices = expect(shape("phi-3.5-mini"), numa="isolate")
    with expecting.placed(expectation.plan):
        assert expectation.plan.forecast.threads == 3
    expectation, notices = expect(shape("llama-2-13b"), numa="isolate")
    assert "one node can give 3.2 GB" in notices[0] and expectation.plan.forecast.threads == 6
    monkeypatch.setattr(numa, "memory_policy", lambda: (3, frozenset([0, 1])))  # numactl's
    assert expect(shape("llama-2-13b"))[0].plan.forecast.numa.policy == "off"
