"""That the scripts behind the published figures run and do their sums."""

import importlib
import json
import math
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tenuto.core.options import LoadOptions
from tenuto.diagnose.bench.runners import DecodeRunner
from tenuto.formats.header import Header, TensorInfo
from tenuto.memory.placement import Placement

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
# Answers as llama-bench does, with speeds that tell which test they are from.
PEER = """
import json, sys
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
tests = []
for batch in map(int, flags["-b"].split(",")):
    if flags["-p"] != "0":
        tests.append({"n_batch": batch, "n_gen": 0, "avg_ts": batch})
    if "-gp" in flags:
        depth, count = map(int, flags["-gp"].split(","))
        tests.append({"n_batch": batch, "n_gen": count, "avg_ts": depth})
print("Repacked 3 tensors", json.dumps(tests, indent=2), sep="\\n")
"""


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def run(script, *arguments):
    command = [sys.executable, BENCHMARKS / script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", sorted(path.stem for path in BENCHMARKS.glob("*.py")))
def test_each_finds_the_names_that_it_imports(name, module):
    if name in ("chart", "voice"):
        pytest.importorskip({"chart": "matplotlib", "voice": "piper"}[name])
    assert module(name).__doc__


def test_a_copied_cache_has_as_many_cells_as_a_computed_one(tiny, module):
    sizes = []
    for runner in (DecodeRunner, module("peers").CopyingRunner):
        options = LoadOptions(context=620, threads=1)
        bare = runner(tiny(), options, Placement(), True)
        assert bare.generate(600, 4).tokens == 4
        sizes.append(len(bare._model.export(0)))
    assert sizes[0] == sizes[1]


def test_a_step_reads_only_the_chosen_experts_and_no_embeddings(module):
    def floats(name, *shape):
        return TensorInfo(f"{name}.weight", shape, 0, 4 * math.prod(shape))

    keys = {"block_count": 2, "expert_used_count": 1, "embedding_length": 8}
    keys |= {"attention.head_count": 1}
    metadata = {"general.architecture": "x"} | {f"x.{key}": value for key, value in keys.items()}
    tensors = [floats("token_embd", 8, 100), floats("output", 8, 100)]
    tensors += [floats(f"blk.{layer}.ffn_up_exps", 8, 10, 4) for layer in (0, 1)]
    header, demand = Header(metadata, tuple(tensors), ()), module("limits").demand

    assert demand(header, 1, 1, 0) == (4 * (800 + 80 + 80), 800 + 80 + 80)
    assert demand(header, 2, 1, 0) == (4 * (800 + 320 * 7 / 16 + 80), 800 + 160 + 80)
    assert demand(header, 1, 1, 10) == (4 * 960 + 10 * 2 * 32, 960 + 10 * 2 * 16)


def test_a_rival_is_compared_in_the_rounds_and_the_run_that_it_shared(module):
    def records(run, contender, variant, *speeds):
        who = {"model": "m", "row": "r", "run": run, "contender": contender, "variant": variant}
        return [who | {"round": n, "tokens_per_second": speed} for n, speed in enumerate(speeds)]

    first = records(1, "tenuto", "", 10, 40, 40) + records(1, "peer", "", 5)
    first += records(1, "stock", "on", 1, 1, 1)
    second = records(2, "tenuto", "", 12, 12) + records(2, "stock", "on", 2, 2)
    second += records(2, "stock", "off", 3, 4)
    rows = module("results").compare(first + second)["m", "r"]
    assert rows["peer"].ratio == 2
    assert (rows["stock"].name, rows["stock"].spread) == ("off", (3, 4))


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("c++"), reason="needs c++")
def test_every_row_reaches_the_results_and_the_chart(tiny, tmp_path):
    peer, out = tmp_path / "peer", tmp_path / "out.jsonl"
    peer.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", PEER])} "$@"')
    peer.chmod(0o755)
    sizes = ["--rounds=1", "--tokens=8", "--prompt=40", "--depth=300", "--stock", "on"]
    table = run("peers.py", tiny(), "--peer", peer, "--out", out, *sizes)

    records = map(json.loads, out.read_text().splitlines())
    assert {r["row"]: r["tokens_per_second"] for r in records if r["contender"] == "peer"} == {
        "Generation": 32,
        "Prompt of 40": 512,
        "Steps of 4": 4,
        "Steps of 8": 8,
        "Generation at depth 300": 300,
    }
    assert table.count("| stock") == table.count("| limit") == 5
    pytest.importorskip("matplotlib")
    run("chart.py", out, tmp_path / "chart.svg")
    assert "Steps of 8" in (tmp_path / "chart.svg").read_text()


def test_loss_and_divergence(module):
    logits, reference = np.log([[1.0, 3.0]]), np.log([[5.0, 5.0]])
    [loss], [divergence] = module("quality").scores(logits, reference, [1, 0])
    assert loss == pytest.approx(math.log(4))
    assert divergence == pytest.approx(0.5 * math.log(2) + 0.5 * math.log(2 / 3))


def test_only_stock_has_no_divergence_from_itself(tiny, tmp_path):
    (tmp_path / "text").write_text("Some text. " * 100)
    run("quality.py", tiny(), tmp_path / "text", tiny(), "--windows=1", "--out", tmp_path / "out")
    found = json.loads((tmp_path / "out").read_text())
    assert found["stock_divergence"] == 0 < found["divergence"] < 0.01


def test_the_sweep_of_formats():
    sizes = ["--batches", 1, 3, "--rounds=1", "--megabytes=1"]
    table = run("formats.py", "--formats", "Q4_K", "BF16", *sizes).splitlines()
    assert [line.count("x ") for line in table if line.startswith(("Q4_K", "BF16"))] == [2] * 4
