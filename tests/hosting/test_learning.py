"""Forecasts follow the speeds that real runs had."""

import threading
from dataclasses import replace

import pytest

from support.machines import laptop
from tenuto.core.model import Span
from tenuto.core.options import LoadOptions
from tenuto.hardware.activity import Counters
from tenuto.hosting.performance import learning, this_machine
from tenuto.hosting.performance.expectation import Expectation
from tenuto.hosting.performance.monitor import SpeedMonitor
from tenuto.memory import planner


@pytest.fixture
def machine(tmp_path):
    return replace(laptop(), name=str(tmp_path))  # which no memo knows


@pytest.fixture
def run(shape, machine, monkeypatch):
    """Shows a monitor steps at some share of their forecast speed, on a clock of its own."""
    now = 0.0

    def run(share, tokens=1, *, others_cores=0, rows=1, **options):
        nonlocal now

        def counters():
            names = ("own", "stolen", "throttled", "periods", "swapped", "reread")
            return Counters(now, dict.fromkeys(names, 0) | {"busy": now * others_cores}, {})

        monkeypatch.setattr(learning, "monotonic", lambda: now)
        monkeypatch.setattr(learning, "read_counters", counters)
        plan = planner.plan(shape("llama-2-13b"), machine, LoadOptions(**options))
        monitor, speed = SpeedMonitor(Expectation(plan, True, counters())), plan.forecast.speed
        parts = speed.step_seconds(tokens, 1, 64 + tokens // 2, prompt=tokens > 1)
        seconds = sum(parts.values()) / share - speed.sampling_seconds * (tokens == 1)
        for _ in range(12):
            now += seconds
            monitor(Span(0, 64, [0] * tokens, rows), seconds)
        for thread in threading.enumerate():
            if thread.name == "tenuto-learning":
                thread.join()

    return run


@pytest.fixture
def corrections(shape, machine):
    def corrections(name="llama-2-13b", **options):
        learnt = replace(machine, runs=this_machine.recall_runs(machine))
        new, old = (planner.plan(shape(name), m, LoadOptions(**options)) for m in (learnt, machine))
        generation = new.forecast.tokens_per_second / old.forecast.tokens_per_second
        return pytest.approx((generation, new.forecast.speed.prompt_correction))

    return corrections


def test_generation_and_prompts_are_each_corrected(run, corrections):
    run(0.6)
    assert corrections() == (0.6, 1)
    run(1.3, tokens=8)
    assert corrections() == (0.6, 1.3)
    assert corrections("qwen3-next-80b", memory_limit="200GB") == (0.6, 1.3)
    assert corrections(kernels="stock") == (1, 1)


def test_the_median_of_the_latest_runs_counts(run, corrections):
    for share in (2, 2, 2, 2, 2, 0.5, 0.7, 0.8, 0.9, 3):
        run(share)
    assert corrections() == (0.8, 1)


@pytest.mark.parametrize(
    "how",
    [
        {"share": 0.6, "others_cores": 1},
        {"share": 0.3},
        {"share": 0.6, "threads": 1},
        {"share": 0.6, "kernels": "stock"},
        {"share": 0.6, "tokens": 4, "rows": 4},
    ],
)
def test_nothing_is_learnt_from_a_run_that_is_not_typical(run, corrections, how):
    run(**how)
    assert corrections() == (1, 1)
