"""The choice between our kernels and llama.cpp's. No outcome here depends on a real time."""

import json
import tempfile
import threading
from dataclasses import replace

import gguf
import numpy as np
import pytest

import tenuto
from support.tiny import ARCHITECTURES, VOCABULARY
from tenuto import _native
from tenuto.backend import child, kernels, race
from tenuto.backend.llama import LlamaModel
from tenuto.backend.miniature import layers_for, write_miniature
from tenuto.backend.race import Lap, Race, judge
from tenuto.backend.weights import Weights
from tenuto.cli import main
from tenuto.core import compute_lock
from tenuto.core.errors import EngineError, MemoryLimitError, ModelFileError, StorageError
from tenuto.core.model import Capacity, Span
from tenuto.core.options import LoadOptions
from tenuto.diagnose.doctor import setup
from tenuto.engine.saving.file import read_saved, write_saved
from tenuto.formats.header import Header, TensorInfo, read_header
from tenuto.hardware.activity import Activity
from tenuto.memory.placement import Placement

BEST = _native.instruction_sets()[0]
EVEN = Lap(reading=1, writing=4)
STOCK_WINS, WE_WIN = [[EVEN], [Lap(0.25, 2)]], [[EVEN], [Lap(2, 8)]]
REQUEST = {"max_tokens": 8, "ignore_eos": True, "seed": 1}
Q4_0, IQ3_S, BF16 = 2, 21, 30


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.delenv("TENUTO_ISA")
    monkeypatch.setattr(kernels, "TIMED", ())
    monkeypatch.setattr(race, "is_disturbed", lambda *_: False)


@pytest.fixture
def outcomes(untimed, monkeypatch, tmp_path):
    """What the next races give or raise. One race too many fails the test."""
    left = []

    def run_trial(*_):
        if isinstance(outcome := left.pop(0), Exception):
            raise outcome
        return outcome

    monkeypatch.setattr(race, "_LEAST_BYTES", 0)
    monkeypatch.setattr(race, "run_trial", run_trial)
    monkeypatch.setattr(race, "processor_name", lambda: str(tmp_path))  # which no memo knows
    yield left
    assert not left


def load(path, **options):
    """Its kernels, whether it is exact, and its notices."""
    seen = []
    with tenuto.load(path, progress=seen.append, **options) as model:
        return model.kernels, model.exact, "".join(getattr(event, "text", "") for event in seen)


@pytest.mark.parametrize(
    ("ours", "stock", "won"),
    [
        ([EVEN] * 3, [Lap(0.5, 2)] * 3, True),
        ([EVEN] * 3, [Lap(0.9, 3.6)] * 3, False),  # faster, but not clearly
        ([EVEN] * 3, [Lap(0.25, 4.4)] * 3, True),  # far faster on prompts, and a little slower
        ([EVEN] * 3, [Lap(0.25, 8)] * 3, False),  # which does not make up for writing slowly
        ([EVEN] * 3, [Lap(2, 2)] * 3, False),
        ([Lap(9, 40), EVEN, Lap(9, 40)], [EVEN] * 3, False),  # we were disturbed
        ([EVEN] * 3, [EVEN, Lap(0.5, 2), EVEN], False),  # one lucky lap
        ([EVEN] * 3, [Lap(0.5, 2), Lap(9, 40), Lap(0.5, 2)], True),  # it was disturbed
    ],
)
def test_stock_wins_only_when_it_is_clearly_faster(ours, stock, won):
    assert judge(ours, stock).stock_won == won


def test_a_race_is_for_what_nobody_has_timed(untimed, monkeypatch):
    def is_open(*sizes):
        tensors = tuple(TensorInfo("", (), kind, size * 10**6) for kind, size in sizes)
        return race.is_open(Header({}, tensors, ()))

    assert is_open((Q4_0, 100)) and not is_open((Q4_0, 10))
    monkeypatch.setattr(kernels, "TIMED", (BEST,))
    assert is_open((Q4_0, 40), (IQ3_S, 60))
    assert is_open((Q4_0, 30), (BF16, 30), (IQ3_S, 40)) == (BEST == "portable")
    monkeypatch.setenv("TENUTO_ISA", BEST)
    assert not is_open((IQ3_S, 100))


def test_a_win_of_stock_is_announced_and_remembered(tiny, outcomes):
    outcomes.append(STOCK_WINS)
    for _ in range(2):
        used, exact, notices = load(tiny(), threads=1)
        assert (used, exact) == ("stock", False)
        assert "read prompts 4.0 times and write 2.0 times" in notices
        assert "--kernels exact" in notices
    assert load(tiny(), threads=1, kernels="exact") == (BEST, True, "")
    outcomes.append(WE_WIN)
    assert load(tiny(), threads=2)[:2] == (BEST, True)


def test_a_mapped_model_is_not_raced(tiny, outcomes):
    assert load(tiny(), memory_limit="7.9MB", context=256)[:2] == (BEST, True)


def test_a_race_that_cannot_be_run_leaves_ours(tiny, outcomes, monkeypatch):
    outcomes += [StorageError("The disk is full."), ModelFileError("It crashes.")]
    assert {load(tiny())[:2] for _ in range(4)} == {(BEST, True)}
    monkeypatch.setattr(kernels, "suit", lambda *_: False)
    assert "--kernels stock may be faster" in load(tiny())[2]


def test_a_busy_machine_puts_the_race_off(tiny, outcomes, monkeypatch):
    busy = iter([True, False, True, False, False])  # before one race, during one, and never
    monkeypatch.setattr(race, "is_disturbed", lambda *_: next(busy))
    outcomes += [STOCK_WINS, STOCK_WINS]
    assert [load(tiny())[0] for _ in range(3)] == [BEST, BEST, "stock"]


def test_a_machine_that_disturbs_every_race_stops_paying_for_them(tiny, outcomes, monkeypatch):
    busy = iter([False, True] * 3)
    monkeypatch.setattr(race, "is_disturbed", lambda *_: next(busy))
    outcomes += [STOCK_WINS] * 3
    assert {load(tiny())[0] for _ in range(5)} == {BEST}

    monkeypatch.setattr(race, "is_disturbed", lambda *_: False)
    monkeypatch.setattr(race, "_WEEK_SECONDS", 1)  # which makes it another week
    outcomes.append(STOCK_WINS)
    assert load(tiny())[0] == "stock"


def test_a_race_that_is_killed_is_run_again(tiny, outcomes):
    outcomes += [EngineError("It was killed."), MemoryLimitError("Memory ran out."), STOCK_WINS]
    assert [load(tiny())[0] for _ in range(3)] == [BEST, BEST, "stock"]


def test_a_race_gives_way_to_a_model_that_computes(tiny, outcomes, monkeypatch):
    def compute():
        with compute_lock.held(lambda: None):
            inside.set()
            done.wait(60)

    def run_trial(*arguments):
        threading.Thread(target=compute, daemon=True).start()
        assert inside.wait(10)
        try:
            return child.run_trial(*arguments)
        finally:
            done.set()

    inside, done = threading.Event(), threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(race, "run_trial", run_trial)
        assert race.run(read_header(tiny()), 1, lambda _: None) is None
    outcomes.append(STOCK_WINS)
    with compute_lock.held(lambda: None):  # once that model's step is over
        pass
    assert load(tiny(), threads=1)[0] == "stock"


def test_only_what_takes_the_threads_processors_disturbs():
    assert not race.is_disturbed(Activity(1, others_cores=0.3), spare_cpus=0)
    assert not race.is_disturbed(Activity(1, others_cores=2), spare_cpus=4)
    assert race.is_disturbed(Activity(1, others_cores=1), spare_cpus=0)
    assert race.is_disturbed(Activity(1, stolen_cores=1), spare_cpus=4)
    assert race.is_disturbed(Activity(1, throttled_share=0.9), spare_cpus=4)


def test_partners_get_the_main_models_kernels(tiny, outcomes):
    outcomes.append(STOCK_WINS)
    with tenuto.load(tiny(), draft=tiny("llama", "Q8_0")) as model:
        assert [m.planned.placement.kernels for m in model._host.partner_models] == ["stock"]


@pytest.mark.parametrize(
    ("first", "stored"), [(STOCK_WINS, "stock"), (WE_WIN, "exact"), (WE_WIN, "auto")]
)
def test_a_saved_generation_keeps_its_kernels(tiny, outcomes, monkeypatch, tmp_path, first, stored):
    outcomes.append(first)
    with tenuto.load(tiny()) as model:
        reply = model.complete("a", **REQUEST)
        reply.pause()
        reply.save(path := tmp_path / "saved")
        reply.cancel()
    if stored == "auto":  # as in older files
        saved = read_saved(path)
        write_saved(path, replace(saved.origin, kernels="auto"), saved.sequence, None)
    assert read_saved(path).origin.kernels == stored
    monkeypatch.setattr(race, "processor_name", lambda: "one that would need a new race")
    assert tenuto.restore(path).result().exact == (first is WE_WIN)


def test_a_plan_knows_who_won_and_starts_no_race(tiny, outcomes, capsys):
    def plan(*flags):
        with pytest.raises(SystemExit):
            main(["plan", str(tiny()), "--json", *flags])
        facts = json.loads(capsys.readouterr().out)
        is_lazy = facts["empty_memory_bytes"] < facts["memory_bytes"]
        return is_lazy, any("--kernels exact" in text for text in facts["advice"])

    assert plan() == (True, False)
    outcomes.append(STOCK_WINS)
    load(tiny())
    assert plan() == (False, True)
    assert plan("--kernels", "exact") == (True, False)


@pytest.mark.parametrize(
    ("option", "overall", "slowdowns"),
    [
        ("auto", 2, []),
        ("stock", 2, []),
        ("exact", 2, [2]),
        ("exact", 0.25, []),
        ("stock", 0.25, [4]),
        ("stock", 1, []),
    ],
)
def test_the_doctor_blames_only_an_option_that_forces_the_slower(option, overall, slowdowns):
    build, result = setup.Build("avx2", "avx2", "avx2"), Race(overall, overall, overall)
    found = setup.of_build(build, "avx2", LoadOptions(kernels=option), result)
    assert [finding.slowdown for finding in found] == slowdowns


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_miniature_runs_on_the_models_own_weights(tiny, tmp_path, architecture):
    layers = 2 if architecture == "qwen3next" else 1  # a hybrid needs one of each kind
    write_miniature(read_header(tiny(architecture)), layers, path := tmp_path / "small.gguf")
    whole = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tiny(architecture)).tensors}
    for tensor in gguf.GGUFReader(path).tensors:
        assert np.array_equal(tensor.data, whole[tensor.name][: len(tensor.data)])
    weights = Weights(read_header(path), Placement(BEST))
    model = LlamaModel(weights, Capacity(256, 256), threads=1)
    logits = model.forward([Span(0, 0, [1, 2, 3], 1)])[0]
    assert np.isfinite(logits).all() and logits.size == (VOCABULARY if layers == 2 else 134)
    model.close()
    weights.close()


@pytest.mark.parametrize(
    ("kinds", "size_bytes", "expected"),
    [
        ("a" * 30, 35, 4),
        ("a" * 30, 999, 10),
        ("aaab" * 8, 1, 4),
        ("a" * 29 + "b", 1, 1),
        ("a", 9, 1),
    ],
)
def test_a_miniature_has_each_kind_of_layer_and_at_most_a_third(kinds, size_bytes, expected):
    tensors = tuple(TensorInfo(f"blk.{n}.{kind}", (), Q4_0, 10) for n, kind in enumerate(kinds))
    header = Header({"general.architecture": "x", "x.block_count": len(kinds)}, tensors, ())
    assert layers_for(header, size_bytes) == expected


@pytest.mark.real
def test_a_real_race(smollm2, untimed, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    seen, header = [], read_header(smollm2)
    with tenuto.load(smollm2, threads=1, context=256, progress=seen.append) as model:
        result = race.recall(header, threads=1)
        assert min(result.reading, result.writing, result.overall) > 0
        assert (model.kernels == "stock") == (not model.exact) == result.stock_won
    timing = [event for event in seen if "Timing" in getattr(event, "task", "")]
    assert (timing[0].done_bytes, timing[-1].done_bytes) == (0, header.size_bytes)
    assert not list(tmp_path.glob("tenuto-*"))
