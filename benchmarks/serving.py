"""Servers side by side: python benchmarks/serving.py MODEL PROMPTS.jsonl NAME=URL ... [--library]

Start each server first, with the same GGUF under the name MODEL. They are timed in turn, on the
same prompts, and no prompt is asked twice. PROMPTS is in MT-Bench's format. Ratios are of the
first server to each other one. `--library` adds Tenuto in this process, without HTTP.
"""

import argparse
import json
import random
from dataclasses import asdict
from pathlib import Path
from statistics import median

import tenuto
from tenuto.core.files import read_text
from tenuto.diagnose.bench.clients import client_for, in_library, measure, over_http


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--library", action="store_true")
    for name, default in {"clients": 1, "each": 1, "tokens": 64, "rounds": 3, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()

    prompts = [json.loads(line)["turns"][0] for line in read_text(given.prompts).splitlines()]
    random.Random(given.seed).shuffle(prompts)
    sides = {
        name: over_http(client_for(url), given.model, given.tokens)
        for name, url in (server.split("=", 1) for server in given.servers)
    }
    if given.library:
        sides["library"] = in_library(
            tenuto.load(given.model, draft="off", progress=False, prompt_cache="off"), given.tokens
        )
    for ask in sides.values():
        ask("Say only: yes.")

    loads, count = {name: [] for name in sides}, given.clients * given.each
    for turn in range(given.rounds):
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            load = measure(sides[name], prompts[turn * count :][:count], given.clients)
            loads[name].append(asdict(load))
            print(name, load, flush=True)

    first = next(iter(loads.values()))
    for figure in first[0]:
        for name, rounds in loads.items():
            ratios = [ours[figure] / own[figure] for ours, own in zip(first, rounds, strict=True)]
            print(
                f"{figure:22}{name:14}{median(own[figure] for own in rounds):8.2f}"
                f"{median(ratios):7.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            )


if __name__ == "__main__":
    main()
