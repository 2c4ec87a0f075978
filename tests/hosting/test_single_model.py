"""One model alone, from `load` to a token."""

import sys
import threading
from pathlib import Path

import pytest

import tenuto
from tenuto.memory import planner

TEAM_CODE = (
    "hosting/teams/",
    "memory/teams",
    *(f"decoding/{name}" for name in ("cascade", "handover", "routed", "specialists", "topics")),
)


@pytest.fixture
def calls():
    """`calls(work)` gives the functions that it ran on any thread, as file:name."""

    def calls(work):
        def note(frame, *_):
            seen.add(frame.f_code)

        seen, before = set(), (sys.gettrace(), threading.gettrace())
        sys.settrace(note)
        threading.settrace(note)
        try:
            work()
        finally:
            sys.settrace(before[0])
            threading.settrace(before[1])
        return {f"{Path(code.co_filename).as_posix()}:{code.co_name}" for code in seen}

    return calls


def answer(model):
    with tenuto.load(model, progress=False) as loaded:
        loaded.chat("Hi", max_tokens=2).result()


def in_teams(functions):
    return {name for name in functions if any(f"tenuto/{part}" in name for part in TEAM_CODE)}


def test_one_model_runs_no_team_code(tiny, calls):
    assert in_teams(calls(lambda: answer(tenuto.Team([tiny("llama", "Q4_1"), tiny()]))))
    alone = calls(lambda: answer(tiny()))
    assert any(name.endswith("engine/engine.py:step") for name in alone)
    assert not in_teams(alone)


def test_a_load_makes_one_plan(tiny, monkeypatch):
    plans, plan = [], planner.plan
    monkeypatch.setattr(planner, "plan", lambda *how: plans.append(plan(*how)) or plans[-1])
    with tenuto.load(tiny(), progress=False) as model:
        assert len(plans) == 1 and model._host.plan is plans[0]
