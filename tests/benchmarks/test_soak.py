"""That the soak and the growth benchmark run, and that the soak can fail."""

import importlib
from dataclasses import replace
from pathlib import Path

import pytest


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def test_the_soak_finds_the_one_answer_that_was_made_wrong(module, tiny, monkeypatch, capsys):
    visits = module("visits")

    async def misheard(visit):
        told = await visits.whole(visit)
        return replace(told, text=f"{told.text}!")

    monkeypatch.setitem(visits.STEADY, "misheard", (0, misheard))
    sizes = ["--minutes=0", "--questions=2", "--threads=1"]
    status = module("soak").main([str(tiny("gemma2")), str(tiny()), *sizes])
    report = capsys.readouterr().out
    assert status == 1
    assert "wrong: 1\n  misheard" in report
    assert report.endswith("stuck: 0\nunexpected: 0\nleft: 0\nlogged: 0\n")


def test_the_soak_tells_a_leak_from_a_warm_up(module):
    def faults(**growing):
        flat = dict.fromkeys(("generations", "cells", "files", "threads", "descriptors"), 0)
        samples = [
            flat | {"minutes": n, "MB": 400 + 10 * min(n, 5), "children": 1} for n in range(31)
        ]
        return module("soak").leftovers(
            [one | {k: one[k] + v * one["minutes"] for k, v in growing.items()} for one in samples]
        )

    assert faults() == faults(MB=0.5) == []
    assert faults(MB=1) == ["24 MB more than after the warm-up"]
    assert faults(files=1, threads=1) == [
        "30 files",
        "30 threads, after at most 10 in the first third",
    ]


def test_growth_has_every_figure_at_both_sizes(module, tiny, capsys):
    sizes = ["--words=3", "--messages=1", "--clients=1", "--tokens=2", "--repeats=1", "--rounds=1"]
    module("growth").main([str(tiny()), "--threads=1", *sizes])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[::6] == [["words", "3", "30"], ["messages", "1", "10"], ["clients", "1", "10"]]
    assert [row[3][-1] for row in rows[1::6]] == ["x"] * 3
