"""What the kernels cost in quality: python benchmarks/quality.py REFERENCE TEXT MODEL...

Perplexity, and mean KL divergence from the unquantized REFERENCE, for Tenuto and for stock, over
the second halves of windows of 512 tokens. Stock's kernels compute the reference. After each ± is
the standard error of the paired difference, from runs of 51 tokens, since neighbours are alike.
"""

import argparse
import hashlib
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import results

from tenuto.backend import kernels
from tenuto.core.errors import TenutoError
from tenuto.core.files import read_text
from tenuto.core.options import LoadOptions
from tenuto.diagnose.bench.process import Process
from tenuto.diagnose.bench.runners import PERPLEXITY_WINDOW, DecodeRunner
from tenuto.formats.header import read_header
from tenuto.hardware.cpu import default_threads
from tenuto.memory.placement import Placement

_RUN_TOKENS = 51  # a window has 255 scored tokens


def engine(path, threads, instruction_set=None):
    options = LoadOptions(context=PERPLEXITY_WINDOW, threads=threads)
    return Process(partial(DecodeRunner, path, options, Placement(instruction_set), True))


def stock_logits(stock, path, window, folder):
    """Computed once for a file and a window."""
    status = path.stat()
    key = repr((path.resolve(), status.st_size, status.st_mtime_ns, window))
    kept = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npy"
    if not kept.exists():
        np.save(partial_file := kept.with_suffix(".partial.npy"), stock("logits", window))
        partial_file.replace(kept)
    return np.load(kept)


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def scores(logits, reference, window):
    """Each token's loss, and each token's divergence."""
    ours, truth = log_softmax(logits), log_softmax(reference)
    losses = -ours[np.arange(len(ours)), window[-len(ours) :]]
    return losses, (np.exp(truth) * (truth - ours)).sum(1)


def standard_error(differences):
    means = differences.reshape(-1, _RUN_TOKENS).mean(1)
    return means.std(ddof=1) / np.sqrt(len(means))


def figures(ours, stock):
    """From each side's `scores` of each window."""
    (loss, divergence), (stock_loss, stock_divergence) = np.hstack(ours), np.hstack(stock)
    return {
        "windows": len(ours),
        "perplexity": np.exp(loss.mean()),
        "stock_perplexity": np.exp(stock_loss.mean()),
        "perplexity_error": standard_error(loss - stock_loss),  # of the logarithm, so relative
        "divergence": divergence.mean(),
        "stock_divergence": stock_divergence.mean(),
        "divergence_error": standard_error(divergence - stock_divergence),
    }


def line(name, found):
    def part(figure, error):
        ours, stock = found[figure], found[f"stock_{figure}"]
        change = f" ({ours / stock - 1:+.2%} ± {error(stock):.2%})" if stock else ""
        return f"{figure} {ours:.5g}, stock {stock:.5g}{change}"

    perplexity = part("perplexity", lambda _: found["perplexity_error"])
    divergence = part("divergence", lambda stock: found["divergence_error"] / stock)
    return f"{name}, {found['windows']} windows | {perplexity} | KL {divergence}"


def read_windows(reference, arguments):
    tokens = reference("tokenize", read_text(str(arguments.text)))
    needed = arguments.windows * PERPLEXITY_WINDOW
    if len(tokens) < needed:
        raise SystemExit(f"The text has {len(tokens)} tokens, not {needed}. Use fewer --windows.")
    return [tokens[at : at + PERPLEXITY_WINDOW] for at in range(0, needed, PERPLEXITY_WINDOW)]


def compare(path, windows, truth, folder, arguments):
    """Yields the figures so far, after each window."""
    ours, theirs = [], []
    with (
        engine(path, arguments.threads, kernels.instruction_set()) as tenuto,
        engine(path, arguments.threads) as stock,
    ):
        for window in windows:
            reference = truth(window, folder)
            ours.append(scores(tenuto("logits", window), reference, window))
            theirs.append(scores(stock_logits(stock, path, window, folder), reference, window))
            yield figures(ours, theirs)


def main(arguments):
    paths = [arguments.reference, *arguments.models]
    if len({read_header(path).metadata["tokenizer.ggml.tokens"] for path in paths}) > 1:
        raise SystemExit("The vocabularies differ. Give quantizations of the reference model.")
    with ExitStack() as stack:
        folder = arguments.cache or Path(stack.enter_context(TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        reference = stack.enter_context(engine(arguments.reference, arguments.threads))
        truth = partial(stock_logits, reference, arguments.reference)
        windows = read_windows(reference, arguments)
        for path in arguments.models:
            for found in compare(path, windows, truth, folder, arguments):
                done = found["windows"] == len(windows)
                print(line(path.stem, found), file=sys.stdout if done else sys.stderr, flush=True)
                if arguments.out:
                    results.append(arguments.out, {"model": path.stem, **found})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("reference", type=Path, help="a GGUF file in BF16")
    add("text", type=Path)
    add("models", nargs="+", type=Path, help="quantizations of the reference")
    add("--windows", type=int, default=4)
    add("--threads", type=int, default=default_threads())
    add("--cache", type=Path, help="a folder that keeps the reference's and stock's logits")
    add("--out", type=Path, help="a JSON-lines file to append the figures to, after each window")
    parsed = parser.parse_args()
    if parsed.windows < 1:
        parser.error("--windows must be positive")
    try:
        main(parsed)
    except TenutoError as error:
        raise SystemExit(str(error)) from None
