"""Compares Tenuto's vectors with transformers', for a model with mean pooling.

    python benchmarks/embeddings.py sentence-transformers/all-MiniLM-L6-v2 [--quant Q8_0]

`--python` names an interpreter that has torch and transformers, if this one does not.
"""

import argparse
import json
import subprocess
import sys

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


if __name__ == "__main__":
    main()
