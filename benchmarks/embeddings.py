"""Compares Tenuto's vectors with transformers', for a model with mean pooling, and its speed with
that on llama.cpp's kernels.

    python benchmarks/embeddings.py sentence-transformers/all-MiniLM-L6-v2 [--quant Q8_0]

`--python` names an interpreter that has torch and transformers, if this one does not.
"""

import argparse
import json
import subprocess
import sys
import time
from statistics import median

import numpy as np

import tenuto

TEXTS = [
    "The quick brown fox jumps over the lazy dog.",
    "",
    "  \n\t",
    "Crème brûlée à Zürich, İstanbul, ΟΔΟΣ, straße, Ångström",
    "Tiếng Việt rất hay",
    "北京是中国的首都。東京タワーへ行きます、がんばって",
    "안녕하세요, 오늘 날씨가 좋네요",
    "नमस्ते दुनिया, यह हिंदी है",
    "مرحبا بالعالم",
    "Привет, мир! Ёжик, йод",
    "ภาษาไทยง่ายนิดเดียว",
    "I love it 😍🎉 👨\u200d👩\u200d👧 ❤️",
    "def f(x):\n    return x**2 + $y  # `c`",
    "€5 ± 3° ™ ½ ﬁne “quoted” — dash…",
    "a" * 150 + " ends here",
    "zero\u200bwidth\0 nul\xa0space\u2028line\x85next soft\xadhyphen",
    "A long text about rivers, taxes and computer number 12345. " * 120,
]
REFERENCE = """
import json, sys, torch
from transformers import AutoModel, AutoTokenizer
repo, context, texts = json.load(sys.stdin)
tokenizer, model = AutoTokenizer.from_pretrained(repo), AutoModel.from_pretrained(repo)
inputs = [tokenizer(t, truncation=True, max_length=context, return_tensors="pt") for t in texts]
with torch.no_grad():
    print(json.dumps([model(**tokens)[0][0].mean(0).tolist() for tokens in inputs]))
"""


def compare_kernels(reference):
    words, random = TEXTS[-1].split(), np.random.default_rng(0)
    ours, stock = (tenuto.load_embedder(reference, kernels=one) for one in ("auto", "stock"))
    lowest = (ours.embed(TEXTS).vectors * stock.embed(TEXTS).vectors).sum(axis=1).min()
    print(f"Lowest cosine with llama.cpp's kernels: {lowest:.6f}")
    for name, count, length in (("questions", 400, 12), ("passages", 50, 110)):
        texts = [" ".join(random.choice(words, length + n % 9)) for n in range(count)]
        rounds = [[speed(model, texts) for model in (ours, stock)] for _ in range(11)]
        ratios = sorted(first / second for first, second in rounds)
        alone = np.vstack([ours.embed(text).vectors for text in texts])
        print(
            f"{count} {name}: {median(one[0] for one in rounds):.0f} tokens/s,",
            f"{median(ratios):.2f} times stock ({ratios[0]:.2f} to {ratios[-1]:.2f}).",
            f"The same bits alone: {np.array_equal(alone, ours.embed(texts).vectors)}",
        )


def speed(model, texts):
    started = time.perf_counter()
    return model.embed(texts).tokens / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repo")
    parser.add_argument("--quant", default="F16")
    parser.add_argument("--python", default=sys.executable)
    arguments = parser.parse_args()
    with tenuto.load_embedder(f"{arguments.repo}:{arguments.quant}") as model:
        ours = model.embed(TEXTS, truncate=True).vectors
    request = json.dumps([arguments.repo, model.context, TEXTS])
    output = subprocess.check_output([arguments.python, "-c", REFERENCE], input=request, text=True)
    theirs = np.array(json.loads(output))
    cosines = (ours * theirs).sum(axis=1) / np.linalg.norm(theirs, axis=1)
    print(f"{len(TEXTS)} texts: lowest cosine {cosines.min():.6f}, mean {cosines.mean():.6f}")
    compare_kernels(f"{arguments.repo}:{arguments.quant}")


if __name__ == "__main__":
    main()
