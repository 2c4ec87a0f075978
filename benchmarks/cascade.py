"""How much of a large model's accuracy a cascade keeps, beside each model alone and beside chance.

    python benchmarks/cascade.py DATA LARGE SMALL --answers FILE [--choosing] [--teams NAME ...]

Answers are greedy, and are written in batches, which changes none of them. They are kept in FILE,
so that a stopped run goes on. speculation.py times the same teams, one answer at a time.
"""

import argparse
import json
import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cascade_rules
import numpy as np
import tasks

import tenuto

SHOTS = 2
RANDOM_SHARE = 0.35  # of the tokens for the large model, which takes as long as the cascade
STREAMS = 24


def at_random(step: tenuto.Step) -> int:
    return -1 if zlib.crc32(f"{step.position}{step.text}".encode()) < RANDOM_SHARE * 2**32 else 0


def teams(small: str) -> dict[str, dict]:
    """Settings by name."""
    return {
        "large": {"cascade": False, "draft": "off"},
        "cascade": {"cascade": tenuto.Cascade(small)},
        "lenient": {"cascade": tenuto.Cascade(small, plausibility=0.1)},
        "deferred": {"cascade": cascade_rules.Deferred(small, threshold=0.01, plausibility=0.05)},
        "long": {"cascade": cascade_rules.Stretches(small, threshold=0.01, plausibility=0.05)},
        "random": {"cascade": tenuto.Cascade(small, route=at_random)},
        "small": {"cascade": tenuto.Cascade(small, threshold=0)},
    }


def problem_sets(data: Path, *, choosing: bool = False) -> dict[str, list[tasks.Problem]]:
    """A rule is chosen on some problems, and reported on the others."""
    gsm8k = tasks.gsm8k(data / "gsm8k-train-600.jsonl", SHOTS)
    if choosing:
        return {"GSM8K": gsm8k[SHOTS : tasks.CALIBRATION]}
    humaneval = tasks.humaneval(data / "humaneval-even.jsonl")
    return {"GSM8K": gsm8k[tasks.CALIBRATION :], "HumanEval": humaneval}


def read_answers(path: Path, small: str) -> dict[tuple[str, str], dict]:
    records = tasks.records(path) if path.exists() else []
    ours = (one for one in records if one["small"] == small or one["team"] == "large")
    return {(one["team"], one["name"]): one for one in ours}


def answer(model: tenuto.LoadedModel, problem: tasks.Problem, team: str, small: str) -> dict:
    settings = {"temperature": 0, "max_tokens": tasks.MAX_TOKENS, "stop": problem.stop}
    result = model.chat(problem.messages, cache_salt="-", **settings, **teams(small)[team]).result()
    made = {"text": result.text, "by_model": result.tokens_by_model, "small": small}
    return {"team": team, "name": problem.name, "right": problem.is_right(result.text), **made}


def answer_all(arguments: argparse.Namespace, problems: list[tasks.Problem]) -> None:
    """A problem's teams follow each other, so that its prompt is read once."""
    small, known = arguments.small, read_answers(arguments.answers, arguments.small)
    pair = tenuto.Team([small, arguments.large])
    with (
        tenuto.load(pair, context=1024, parallel=STREAMS, prompt_cache="off") as model,
        arguments.answers.open("a", buffering=1) as file,
        ThreadPoolExecutor(STREAMS) as pool,
    ):

        def work(problem: tasks.Problem) -> None:
            for team in ("large", *arguments.teams, "small"):
                if (team, problem.name) not in known:
                    file.write(json.dumps(answer(model, problem, team, small)) + "\n")

        list(pool.map(work, problems))


def wilson(right: int, count: int, z: float = 1.96) -> tuple[float, float]:
    centre = right + z * z / 2
    half = z * math.sqrt(right * (count - right) / count + z * z / 4)
    return (centre - half) / (count + z * z), (centre + half) / (count + z * z)


def gap_recovered(marks: np.ndarray) -> tuple[float, ...]:
    """From a row of (small, team, large) for each problem. The interval is a paired bootstrap's."""
    draws = np.random.default_rng(0).integers(len(marks), size=(10_000, len(marks)))
    small, team, large = np.concatenate([[marks.mean(axis=0)], marks[draws].mean(axis=1)]).T
    shares = (team - small) / np.maximum(large - small, 1 / len(marks))
    return shares[0], *np.percentile(shares[1:], [2.5, 97.5])


def report(title: str, problems: list[tasks.Problem], known: dict, small: str) -> None:
    print(f"\n{title}: right (95% interval); gap recovered; the small model's tokens")
    for team in teams(small):
        three = ("small", team, "large")
        names = [p.name for p in problems if all((each, p.name) in known for each in three)]
        if not names:
            continue
        marks = np.array([[known[each, name]["right"] for each in three] for name in names], float)
        right = int(marks[:, 1].sum())
        counts = [known[team, name]["by_model"] for name in names]
        written = sum(sum(count.values()) for count in counts)
        print(
            f"{team:8} {right:3} of {len(names)} = {right / len(names):.1%}",
            "({:.1%} to {:.1%});".format(*wilson(right, len(names))),
            "{:.0%} ({:.0%} to {:.0%});".format(*gap_recovered(marks)),
            f"{sum(count.get(small, 0) for count in counts) / max(written, 1):.0%}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder with GSM8K's and HumanEval's files")
    parser.add_argument("large")
    parser.add_argument("small", help="a stored name")
    parser.add_argument("--answers", type=Path, required=True)
    parser.add_argument("--teams", nargs="*", default=["cascade"], choices=list(teams("small")))
    parser.add_argument("--choosing", action="store_true", help="on GSM8K's first problems")
    parser.add_argument("--report", action="store_true", help="only on the answers so far")
    arguments = parser.parse_args()
    for title, problems in problem_sets(arguments.data, choosing=arguments.choosing).items():
        if not arguments.report:
            answer_all(arguments, problems)
        report(title, problems, read_answers(arguments.answers, arguments.small), arguments.small)


if __name__ == "__main__":
    main()
