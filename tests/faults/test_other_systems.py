"""What macOS and Windows lack, taken away on whatever system runs the tests."""

import json

import pytest

import tenuto
from tenuto import _native
from tenuto.backend import kernels
from tenuto.cli import main
from tenuto.hardware import activity, cpu, gpus, memory, numa


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.delenv("TENUTO_ISA", raising=False)
    monkeypatch.setattr(_native, "instruction_sets", list)
    monkeypatch.setattr(kernels, "_attach_once", kernels._attach_once.__wrapped__)


def test_a_build_without_kernels_answers_on_stock_and_says_why(no_kernels, tiny):
    events = []
    with tenuto.load(tiny(), progress=events.append) as model:
        result = model.complete("a", max_tokens=4, ignore_eos=True).result()
    assert (len(result.tokens), result.exact) == (4, False)
    assert any("MinGW" in event.text for event in events if isinstance(event, tenuto.Notice))


def test_its_plan_has_a_pool_of_one_context_that_is_resident_from_the_start(
    no_kernels, tiny, capsys
):
    with pytest.raises(SystemExit, match="0"):
        main(["plan", str(tiny()), "--parallel=4", "--context=256", "--json"])
    plan = json.loads(capsys.readouterr().out)
    assert (plan["cells"], plan["empty_memory_bytes"]) == (256, plan["memory_bytes"])


def test_the_machine_is_known_without_proc_and_sys(tmp_path):
    assert cpu.default_threads(tmp_path) >= 1
    assert cpu.processor_name(tmp_path)
    assert memory.available_bytes(tmp_path) > 0
    assert not numa.read_nodes(tmp_path) and not gpus.installed_cards(tmp_path)
    assert not any(activity.read_counters(tmp_path).counts.values())
