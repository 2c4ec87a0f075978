"""Compares a reranker's scores with sentence-transformers'.

python benchmarks/reranking.py cross-encoder/ms-marco-MiniLM-L6-v2 [--python WITH_THAT_LIBRARY]
"""

import argparse
import json
import subprocess
import sys

import numpy as np
from embeddings import TEXTS

import tenuto

QUERIES = ["Which animal jumps?", "capital of China", "how to square a number in Python", "Ёжик"]
DOCUMENTS = [
    *TEXTS[:1],
    *TEXTS[3:-1],
    "Beijing has been the capital of China since 1949.",
    "Kangaroos can jump three times their own height.",
    "The ** operator raises a number to a power.",
    "Rivers carry silt to the sea. " * 50,
]
REFERENCE = """
import json, sys
from sentence_transformers import CrossEncoder
repo, queries, documents = json.load(sys.stdin)
model = CrossEncoder(repo)
print(json.dumps([model.predict([(q, d) for d in documents]).tolist() for q in queries]))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repo")
    parser.add_argument("--python", default=sys.executable)
    arguments = parser.parse_args()
    with tenuto.load_reranker(arguments.repo) as model:
        rankings = [sorted(model.rerank(query, DOCUMENTS).results) for query in QUERIES]
    ours = np.array([[score for _, score in ranking] for ranking in rankings])
    request = json.dumps([arguments.repo, QUERIES, DOCUMENTS])
    output = subprocess.check_output([arguments.python, "-c", REFERENCE], input=request, text=True)
    theirs = np.array(json.loads(output))
    same = (ours.argsort() == theirs.argsort()).all(axis=1).sum()
    print(f"{ours.size} scores from {theirs.min():.1f} to {theirs.max():.1f}")
    print(f"Largest difference: {abs(ours - theirs).max():.4f}")
    print(f"The same order for {same} of {len(QUERIES)} queries")


if __name__ == "__main__":
    main()
