"""That the benchmark runs and does its sums. How fast anything is, it alone says."""

import json
import subprocess
import sys

import pytest

from support.servers import closed_address
from support.serving import Running
from tenuto.diagnose.bench.suite import Comparison, summarize
from tenuto.store import Store


def bench(*arguments):
    command = [sys.executable, "-m", "tenuto", "bench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_ratio_is_the_median_of_the_rounds_against_the_better_stock():
    runs = [[10, 30, 24], [1, 2, 3], [5, 10, 4]]
    assert summarize("x", "u", runs, float, max) == Comparison("x", "u", 24, 5, 3, (2, 6))
    assert summarize("x", "u", runs, float, min).stock == 2


def test_every_row_is_measured(tiny, tmp_path):
    (tmp_path / "text").write_text("Some text. " * 100)
    sizes = ["--rounds=1", "--prompt=40", "--generate=8", "--depth=100"]
    done = bench(tiny(), *sizes, "--perplexity", tmp_path / "text", "--json")
    rows = {row["name"]: row for row in json.loads(done.stdout)["rows"]}
    compared = {"Prompt of 40", "Generation at depth 100", "Steps of 8 tokens", "Peak memory"}
    assert all(rows[name]["stock"] > 0 < rows[name]["tenuto"] for name in compared)
    assert rows["Perplexity, 2 windows"]["ratio"] == pytest.approx(1, abs=0.01)


def test_the_table_without_stock(tiny):
    table = bench(tiny(), "--rounds=1", "--prompt=0", "--generate=4", "--no-stock").stdout
    assert "Generation (tokens/s)" in table and "stock" not in table and "Prompt of" not in table


def test_clients_beside_a_server(tiny):
    Store().pull(tiny(), name="tiny")
    with Running() as server:
        sizes = ["--rounds=2", "--generate=64", "--clients=3", "--json"]
        done = bench("tiny", *sizes, "--against", f"{server.url}/v1")
        answered = server.http.get("/metrics").text
    rows = json.loads(done.stdout)["rows"]
    assert [row["ratio"] > 0 < row["stock"] for row in rows] == [True] * 3
    assert 'route="/v1/chat/completions",status="200"} 7.0' in answered
    assert "Check that it is running" in bench("tiny", "--against", closed_address()).stderr
