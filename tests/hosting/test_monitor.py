"""A load's use of its forecast, through the public API."""

import math
import threading

import tenuto
from support.serving import eventually
from tenuto.core import compute_lock
from tenuto.hardware.activity import Activity
from tenuto.hosting.performance import expectation, microbenchmark, monitor
from tenuto.hosting.teams import in_turn


def test_a_lone_generation_that_crawls_says_so_once_and_nobody_waits(tiny, monkeypatch):
    def glance(seconds):
        watchers.append(threading.current_thread())
        assert answered.wait(20)
        return Activity(seconds)

    def notices():
        events = model.complete([1, 9, 9], max_tokens=20, ignore_eos=True).events(timeout=10)
        return [event.text for event in events if isinstance(event, tenuto.Notice)]

    watchers, answered = [], threading.Event()
    monkeypatch.setattr(expectation, "glance", glance)
    monkeypatch.setattr(expectation, "FAR_BELOW", math.inf)
    monkeypatch.setattr(expectation, "_LEAST_MEASURED_BYTES", 0)
    monkeypatch.setattr(monitor, "PATIENCE_SECONDS", 0)
    with tenuto.load(tiny(), progress=False) as model:
        assert notices() == []
        answered.set()
        eventually(lambda: watchers and not watchers[0].is_alive())
        (notice,) = notices()
        assert notice.startswith("Expected") and notices() == [] and len(watchers) == 1


def test_other_models_compute_while_the_machine_is_measured(monkeypatch):
    held, filler = [], microbenchmark._filler
    monkeypatch.setattr(
        microbenchmark,
        "_filler",
        lambda *how: held.append(takes_a_turn_elsewhere()) or filler(*how),
    )
    microbenchmark.measure(1, 1)
    assert len(held) > 5


def test_other_models_compute_while_one_is_loaded_in_turn(tiny, monkeypatch):
    loads, load = [], in_turn.load_weights
    monkeypatch.setattr(
        in_turn, "load_weights", lambda *how: loads.append(takes_a_turn_elsewhere()) or load(*how)
    )
    team = tenuto.Team([tiny(), tiny("llama", "Q4_1")])
    with tenuto.load(team, memory_limit="11MB", threads=1, progress=False) as model:
        model.chat("Hi", max_tokens=2).result()
        assert model._host.plan.in_turn and loads


def takes_a_turn_elsewhere():
    def step():
        with compute_lock.held(lambda: None):
            done.set()

    done = threading.Event()
    threading.Thread(target=step, daemon=True).start()
    assert done.wait(10)


def test_the_warning_of_a_slow_run_comes_before_the_weights_are_read(tiny, monkeypatch):
    monkeypatch.setattr("tenuto.hosting.performance.expectation._LEAST_MEASURED_BYTES", 0)
    monkeypatch.setattr("tenuto.hosting.performance.expectation.SLOW_TOKENS_PER_SECOND", 1e12)
    seen = []
    tenuto.load(tiny(), progress=seen.append).close()
    said = [getattr(event, "text", None) or event.task for event in seen]
    before = said[: said.index("Loading the model")]
    assert before[-1].startswith("This will be slow")
