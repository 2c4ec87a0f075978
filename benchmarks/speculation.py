"""Times speculation and the cascade against plain decoding, one answer at a time.

    python benchmarks/speculation.py DATA LARGE SMALL [--sets NAME ...] [--seeded]

For each prompt the ways of decoding alternate. The large model has read the prompt beforehand, and
that time is reported apart. The small one has not, so its reading counts as part of the answer.
"""

import argparse
import json
from collections import Counter, defaultdict
from functools import partial
from itertools import groupby
from pathlib import Path
from time import perf_counter

import cascade
import tasks

import tenuto

LOSSLESS = ("plain", "lookup", "draft")
EDITS = (
    "Correct the spelling in this text, and change nothing else.\n\nThe old ligthhouse stood on a "
    "rock a mile from the shore. Every evening its keeper climbed the hundred stairs, trimed the "
    "wick and polished the great lens. In winter the suply boat often could not land for weeks, "
    "and he lived on fish and biscuits. He kept a diary in which he noted the wether, the ships "
    "that passed and the birds that struck the glass.",
    "Rename the variable `total` to `balance` in this code.\n\n```python\ndef settle(entries, "
    "limit):\n    total = 0\n    for entry in entries:\n        if entry.kind == 'credit':\n"
    "            total += entry.amount\n        elif total - entry.amount < -limit:\n"
    "            raise ValueError(f'{entry.name} exceeds the limit')\n        else:\n"
    "            total -= entry.amount\n    return total\n```",
    "Rewrite this notice with Thursday in place of Tuesday.\n\nThe library will close at noon on "
    "Tuesday so that the heating can be repaired. Books that are due on Tuesday may be returned a "
    "day later without a fine. The reading group, which usually meets upstairs, will meet in the "
    "town hall at the usual time. We are sorry for the trouble, and thank you for your patience.",
)
CALLS = (  # a tool, the argument that changes, the others, and three batches of values
    (
        "read_file",
        "path",
        {"encoding": "utf-8", "max_bytes": 4096},
        "a.py b.py;c.py d.py;main.py setup.py test.py",
    ),
    (
        "get_weather",
        "city",
        {"units": "metric", "days": 3},
        "Oslo Lima;Rome Riga;Cairo Perth Quito",
    ),
    (
        "send_mail",
        "to",
        {"subject": "Meeting moved", "urgent": False},
        "ann bo;cy di;carl eve finn",
    ),
)


def agent(name: str, key: str, others: dict, batches: str) -> tasks.Problem:
    """It has answered two requests with JSON calls, and gets a third."""
    messages = []
    for batch in map(str.split, batches.split(";")):
        calls = (json.dumps({"name": name, "arguments": {key: one, **others}}) for one in batch)
        messages.append({"role": "user", "content": f"Call {name} for: {', '.join(batch)}"})
        messages.append({"role": "assistant", "content": "\n".join(calls)})
    return tasks.Problem(name, messages[-2]["content"], bool, examples=tuple(messages[:-2]))


def problem_sets(data: Path) -> dict[str, list[tasks.Problem]]:
    def unmarked(name: str, prompt: str) -> tasks.Problem:
        return tasks.Problem(name, prompt, bool)

    questions = groupby(tasks.records(data / "mt-bench.jsonl"), lambda one: one["category"])
    marked = cascade.problem_sets(data)
    return {
        "GSM8K": tasks.gsm8k(data / "gsm8k-train-600.jsonl")[tasks.CALIBRATION :],
        "GSM8K-shots": marked["GSM8K"],
        "GSM8K-choosing": cascade.problem_sets(data, choosing=True)["GSM8K"],
        "HumanEval": marked["HumanEval"],
        "editing": [unmarked(f"edit/{number}", text) for number, text in enumerate(EDITS)],
        "calls": [agent(*one) for one in CALLS],
    } | {
        f"MT-Bench/{category}": [unmarked(str(one["question_id"]), one["turns"][0]) for one in run]
        for category, run in questions
    }


def ways(small: str) -> dict[str, dict]:
    lossless = zip(LOSSLESS, ("off", "ngram", small), strict=True)
    return {name: {"draft": draft} for name, draft in lossless} | {
        name: team | {"draft": "auto"}
        for name, team in cascade.teams(small).items()
        if name != "large"
    }


def timed(model: tenuto.LoadedModel, problem: tasks.Problem, way: str, settings: dict) -> dict:
    """Each run has a salt of its own, or it would find another's answer, or guess from that."""
    salted = {"cache_salt": f"{way} {problem.name}", "stop": problem.stop}
    began = perf_counter()
    model.chat(problem.messages, draft="off", max_tokens=1, **salted).result()
    read = perf_counter()
    result = model.chat(problem.messages, **settings, **salted).result()
    times = {"reading": read - began, "writing": perf_counter() - read}
    text = [result.text, *result.tokens, *(entry.logprob for entry in result.logprobs)]
    return {"tokens": len(result.tokens), "text": text, **times}


def measure(
    model: tenuto.LoadedModel, problems: list[tasks.Problem], settings: dict[str, dict]
) -> list[dict[str, dict]]:
    rows = []
    for number, problem in enumerate(problems):
        order = list(settings)[:: -1 if number % 2 else 1]
        rows.append({way: timed(model, problem, way, settings[way]) for way in order})
    return rows


def crowded(model: tenuto.LoadedModel, problems: list[tasks.Problem], settings: dict) -> None:
    """All at once, in turns. Each has been read beforehand, with a salt of its own."""
    speeds, written = defaultdict(list), defaultdict(list)
    for number in range(3):
        for way in list(settings)[:: -1 if number % 2 else 1]:
            asked = [
                partial(model.chat, p.messages, cache_salt=f"{way} {number} {p.name}")
                for p in problems
            ]
            for reply in [ask(draft="off", max_tokens=1) for ask in asked]:
                reply.result()
            began = perf_counter()
            results = [reply.result() for reply in [ask(**settings[way]) for ask in asked]]
            speeds[way].append(sum(len(one.tokens) for one in results) / (perf_counter() - began))
            written[way].append([one.tokens for one in results])
    for way in list(settings)[1:]:
        ratios = sorted(a / b for a, b in zip(speeds[way], speeds["plain"], strict=True))
        print(
            f"  {len(problems)} at once, {way:8}",
            "{1:.2f}x ({0:.2f} to {2:.2f});".format(*ratios),
            f"the same tokens: {written[way] == written['plain']}",
            flush=True,
        )


def report(title: str, rows: list[dict[str, dict]]) -> None:
    def speed(runs: list[dict], *parts: str) -> float:
        return sum(run["tokens"] for run in runs) / sum(run[p] for run in runs for p in parts)

    plain = [row["plain"] for row in rows]
    tokens = sum(run["tokens"] for run in plain)
    print(f"{title}: {len(rows)} prompts, {tokens} tokens at {speed(plain, 'writing'):.1f}/s")
    for way in (way for way in rows[0] if way != "plain"):
        runs = [row[way] for row in rows]
        each = [
            speed([a], "writing") / speed([b], "writing") for a, b in zip(runs, plain, strict=True)
        ]
        whole = speed(runs, "reading", "writing") / speed(plain, "reading", "writing")
        same = Counter(a["text"] == b["text"] for a, b in zip(runs, plain, strict=True))[True]
        print(
            f"  {way:8} {speed(runs, 'writing') / speed(plain, 'writing'):.2f}x",
            f"({min(each):.2f} to {max(each):.2f}); with the prompt {whole:.2f}x;",
            f"the same text {same} times",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder with the three public sets")
    parser.add_argument("large")
    parser.add_argument("small")
    parser.add_argument("--sets", nargs="+", default=[], help="all, if none is named")
    parser.add_argument("--ways", nargs="+", default=["draft"], choices=list(ways("small"))[1:])
    parser.add_argument("--prompts", type=int, default=4, help="the first so many of each set")
    parser.add_argument("--skip", type=int, default=0)
    parser.add_argument("--max-tokens", type=int, default=tasks.MAX_TOKENS)
    parser.add_argument("--seeded", action="store_true", help="the default sampling, not greedy")
    parser.add_argument("--at-once", action="store_true", help="as on a busy server")
    parser.add_argument("--log", type=Path, help="gets each prompt's runs, as JSON lines")
    arguments = parser.parse_args()

    sampling = {"seed": 1, "logprobs": True} if arguments.seeded else {"temperature": 0}
    common = sampling | {"max_tokens": arguments.max_tokens}
    settings = {way: ways(arguments.small)[way] | common for way in ("plain", *arguments.ways)}
    together = []
    with tenuto.load(
        arguments.large, draft=arguments.small, context=2048, prompt_cache="off"
    ) as model:
        model.chat("Count to twenty.", max_tokens=24).result()
        pace = model._host.main.decoding.pace
        for title, problems in problem_sets(arguments.data).items():
            if (
                title in arguments.sets
                or title.split("/")[0] in arguments.sets
                or not arguments.sets
            ):
                chosen = problems[arguments.skip :][: arguments.prompts]
                if arguments.at_once:
                    crowded(model, chosen, settings)
                    continue
                rows = measure(model, chosen, settings)
                report(title, rows)
                print(f"  a step of 4 tokens costs {pace.seconds(4) / pace.seconds(1):.2f} of 1")
                together += rows if title.startswith("MT-Bench") else []
                if arguments.log:
                    with arguments.log.open("a") as log:
                        log.writelines(json.dumps({"set": title, **row}) + "\n" for row in rows)
    if together:
        report("MT-Bench", together)


if __name__ == "__main__":
    main()
