"""Compares the cascade's signals and rollback rules, on a large model's recorded answers.

    python benchmarks/signals.py GSM8K.jsonl LARGE SMALL --answers FILE

The small model proposes a token at each position of those answers. A proposal is bad if the large
model gives it under a tenth of its top probability.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import tasks

import tenuto
from tenuto.core.model import Span
from tenuto.core.settings import MAX_TOP_LOGPROBS
from tenuto.decoding.drafters.lookup import as_text, find

BAD_SHARE = 0.1
HANDED_OVER = 0.25
OVERRULED = 0.08  # of all positions: the small model's other choice stands


def record(large: str, problems: list[tasks.Problem], path: Path) -> None:
    settings = {"temperature": 0, "max_tokens": tasks.MAX_TOKENS, "top_logprobs": MAX_TOP_LOGPROBS}
    with tenuto.load(large, prompt_cache="off") as model, path.open("w") as file:
        for reply in [model.chat(problem.prompt, **settings) for problem in problems]:
            result = reply.result()
            top = [[(one.token, one.logprob) for one in entry.top] for entry in result.logprobs]
            answer = {"prompt": reply.control.prompt, "tokens": result.tokens, "top": top}
            file.write(json.dumps(answer) + "\n")


def proposals(small: tenuto.LoadedModel, answer: dict) -> np.ndarray:
    """For each position: what the small model knows (6 columns), and the large one's verdict."""
    model, prompt = small._host.main.model, answer["prompt"]
    tokens, rows = prompt + answer["tokens"], []
    model.rewind(0, 0)
    model.forward([Span(0, 0, prompt[:-1])])
    for start in range(len(prompt) - 1, len(tokens) - 1, model.capacity.step_rows):
        span = tokens[start : min(start + model.capacity.step_rows, len(tokens) - 1)]
        for end, logits in enumerate(
            model.forward([Span(0, start, span, len(span))])[0], start + 1
        ):
            odds = np.exp(logits - logits.max())
            odds /= odds.sum()
            token, (second, first) = int(odds.argmax()), np.partition(odds, -2)[-2:]
            match = find(text := as_text(tokens[:end]), text)
            seconded = np.log1p(match.length) * (1 if match.token == token else -1) if match else 0
            digit, entropy = small.detokenize([token]).isdigit(), -odds @ np.log(odds + 1e-30)
            top = dict(answer["top"][end - len(prompt)])
            rank = [*top, token].index(token)
            logprob = top.get(token, min(top.values()))
            verdict = (logprob, logprob - max(top.values()), rank)
            rows.append(
                (first, first - second, -entropy, np.log(1.001 - first), seconded, digit, *verdict)
            )
    return np.array(rows)


def fitted(features: np.ndarray, good: np.ndarray) -> np.ndarray:
    """Logistic regression. Each half of the positions is scored by a fit to the other half."""
    inputs, scores = np.c_[features, np.ones(len(good))], np.zeros(len(good))
    first = np.arange(len(good)) < len(good) // 2
    for seen in (first, ~first):
        x, weights = inputs[seen], np.zeros(inputs.shape[1])
        for _ in range(25):
            p = 1 / (1 + np.exp(-x @ weights))
            hessian = x.T * (p * (1 - p)) @ x + np.eye(len(weights))
            weights += np.linalg.solve(hessian, x.T @ (good[seen] - p) - weights)
        scores[~seen] = inputs[~seen] @ weights
    return scores


def report(rows: np.ndarray) -> None:
    logprob, log_share, rank = rows[:, 6:].T
    good = log_share >= np.log(BAD_SHARE)
    print(f"{len(rows)} positions: {np.mean(rank == 0):.1%} agree, {np.mean(~good):.1%} are bad")
    print(f"\nBad proposals that are caught by handing over {HANDED_OVER:.0%} of the tokens")
    signals = dict(zip(("top probability", "margin", "entropy"), rows.T, strict=False))
    for name, signal in (signals | {"fitted router": fitted(rows[:, :6], good)}).items():
        print(f"  {name:18} {np.mean(signal[~good] < np.quantile(signal, HANDED_OVER)):.0%}")

    print(f"\nLog-probability lost for each 100 tokens, if {OVERRULED:.0%} differ and yet stand")
    noise = np.random.default_rng(0).random(len(rows))
    rules = {"no check": rows[:, 0], "rank": -rank - noise, "probability": logprob}
    for name, rule in (rules | {"share of the top": log_share}).items():
        standing = np.argsort(-rule[rank > 0])[: round(OVERRULED * len(rows))]
        print(f"  {name:18} {-100 * log_share[rank > 0][standing].sum() / len(rows):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("large")
    parser.add_argument("small")
    parser.add_argument("--answers", type=Path, required=True, help="recorded, if it is missing")
    parser.add_argument("--problems", type=int, default=60)
    arguments = parser.parse_args()
    if not arguments.answers.exists():
        count = min(arguments.problems, tasks.CALIBRATION)
        record(arguments.large, tasks.gsm8k(arguments.gsm8k)[:count], arguments.answers)
    with tenuto.load(arguments.small, prompt_cache="off") as small:
        report(np.concatenate([proposals(small, one) for one in tasks.records(arguments.answers)]))


if __name__ == "__main__":
    main()
