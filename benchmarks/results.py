"""The table of what peers.py has recorded: python benchmarks/results.py RESULTS.jsonl

A line of the file is one speed: of one contender, for one row, in one round. A comparison uses the
rounds in which both sides ran, of the latest run that has any.
"""

import json
import sys
from collections import ChainMap, defaultdict
from pathlib import Path
from statistics import median

from tenuto.diagnose.bench.suite import summarize

FORMAT = 1
RIVALS = ("stock", "peer", "limit")


def append(path, record):
    with path.open("a") as file:
        print(json.dumps({"format": FORMAT, **record}), file=file)


def read(path):
    records = [json.loads(line) for line in path.read_text().splitlines()]
    if any(record.get("format") != FORMAT for record in records):
        raise SystemExit(f"{path} is not from this version of peers.py. Measure into a new file.")
    return records


def compare(records):
    """By model and row, and then by rival: a `Row` whose `stock` is that rival's speed, and whose
    name is the rival's better variant. The `Row` of "tenuto" has no rival."""
    runs = defaultdict(lambda: defaultdict(dict))
    for r in records:
        speeds = runs[r["model"], r["row"], r["run"]][r["contender"], r["variant"]]
        speeds[r["round"]] = r["tokens_per_second"]
    table = defaultdict(dict)
    for (model, row, _), speeds in runs.items():
        if ours := next((s for (name, _), s in speeds.items() if name == "tenuto"), None):
            table[model, row]["tenuto"] = summarize("", "", [list(ours.values())], float, max)
            table[model, row] |= dict(_against(ours, speeds))
    return table


def _against(ours, speeds):
    for rival in RIVALS:
        variants = {v: s for (name, v), s in speeds.items() if name == rival}
        if rival == "limit" and len(variants) > 1:  # what binds may change from round to round
            variants = {" or ".join(variants): ChainMap(*variants.values())}
        rounds = sorted(set(ours).intersection(*variants.values()))
        if variants and rounds:
            paired = {v: [s[number] for number in rounds] for v, s in variants.items()}
            best = max(paired, key=lambda variant: median(paired[variant]))
            runs = [[ours[number] for number in rounds], paired[best]]
            yield rival, summarize(best, "tokens/s", runs, float, max)


def lines(records):
    for (model, name), rows in compare(records).items():
        cells = (_cell(rival, rows[rival]) for rival in RIVALS if rival in rows)
        yield " | ".join([model, f"{name:24}", f"Tenuto {rows['tenuto'].tenuto:.4g}", *cells])


def _cell(rival, row):
    figure = "{:.0%}".format if rival == "limit" else "{:.2f}x".format
    spread = f" ({' to '.join(map(figure, row.spread))})" if row.spread else ""
    return f"{rival} {row.stock:.4g} [{row.name}] {figure(row.ratio)}{spread}"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    print(*lines(read(Path(sys.argv[1]))), sep="\n")
