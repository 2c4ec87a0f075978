"""Compares Tenuto's conversion of a checkpoint with a GGUF made by llama.cpp's own tools.

    python benchmarks/conversion.py CHECKPOINT_FOLDER REFERENCE.gguf TEXT_FILE

Both files run on llama.cpp's stock kernels. The exit status is 1 if the token ids differ, or the
perplexities by more than 1%.
"""

import argparse
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import llama_cpp.llama_cpp as llama
import numpy as np
import psutil
from gguf import GGUFReader, LlamaFileType

from tenuto.core.events import ignore
from tenuto.store.convert import convert

WINDOW_TOKENS = 512
TOLERANCE = 0.01
_silence = llama.llama_log_callback(lambda level, text, data: None)


@contextmanager
def loaded(path: Path) -> Iterator[llama.llama_model_p]:
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    if not model:
        sys.exit(f"llama.cpp cannot load {path}.")
    yield model
    llama.llama_model_free(model)


def tokenize(model: llama.llama_model_p, text: bytes) -> list[int]:
    tokens = (llama.llama_token * (2 * len(text) + 8))()
    vocab = llama.llama_model_get_vocab(model)
    return tokens[: llama.llama_tokenize(vocab, text, len(text), tokens, len(tokens), True, True)]


def window_loss(model: llama.llama_model_p, window: list[int]) -> float:
    """The mean negative log-likelihood of a window's second half, given what precedes it."""
    params = llama.llama_context_default_params()
    params.n_ctx = params.n_batch = len(window)
    params.n_threads_batch = psutil.cpu_count(logical=False) or 1
    context = llama.llama_init_from_model(model, params)
    batch = llama.llama_batch_init(len(window), 0, 1)
    batch.n_tokens, half = len(window) - 1, len(window) // 2
    for i, token in enumerate(window[:-1]):
        batch.token[i], batch.pos[i], batch.logits[i] = token, i, i >= half
        batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
    if llama.llama_decode(context, batch):
        sys.exit("llama.cpp could not evaluate the text.")
    targets = window[half + 1 :]
    size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    logits = np.ctypeslib.as_array(llama.llama_get_logits(context), (len(targets), size))
    shifted = logits - logits.max(axis=1, keepdims=True)
    losses = np.log(np.exp(shifted).sum(axis=1)) - shifted[range(len(targets)), targets]
    llama.llama_batch_free(batch)
    llama.llama_free(context)
    return float(losses.mean())


def evaluate(path: Path, text: bytes, windows: int) -> tuple[list[int], float]:
    """The token ids of the whole text, and the perplexity of its first windows."""
    with loaded(path) as model:
        tokens = tokenize(model, text)
        starts = range(0, len(tokens) - WINDOW_TOKENS + 1, WINDOW_TOKENS)[:windows]
        if not starts:
            sys.exit(f"The text needs at least {WINDOW_TOKENS} tokens.")
        losses = [window_loss(model, tokens[start : start + WINDOW_TOKENS]) for start in starts]
    return tokens, math.exp(sum(losses) / len(losses))


def differing_tensors(ours: GGUFReader, reference: GGUFReader) -> list[str]:
    left, right = ({tensor.name: tensor for tensor in file.tensors} for file in (ours, reference))
    same = {
        name
        for name in left.keys() & right.keys()
        if left[name].tensor_type == right[name].tensor_type
        and np.array_equal(left[name].data, right[name].data)
    }
    return sorted((left.keys() | right.keys()) - same)


def print_differences(ours: GGUFReader, reference: GGUFReader) -> None:
    tensors = differing_tensors(ours, reference)
    print(f"Differing tensors: {len(tensors)} of {len(reference.tensors)}", *tensors[:10])
    left, right = (
        {key: field.contents() for key, field in file.fields.items() if not key.startswith("GGUF.")}
        for file in (ours, reference)
    )
    print("Differing metadata:", *(key for key in left if right.get(key, left[key]) != left[key]))
    print("  only ours:", *sorted(left.keys() - right.keys()))
    print("  only the reference's:", *sorted(right.keys() - left.keys()))


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare a conversion with llama.cpp's.")
    parser.add_argument("checkpoint", type=Path, help="a folder of safetensors")
    parser.add_argument("reference", type=Path, help="its GGUF, which sets the quantization")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW_TOKENS} tokens each")
    args = parser.parse_args()
    llama.llama_log_set(_silence, None)
    llama.llama_backend_init()

    reference = GGUFReader(args.reference)
    file_type = LlamaFileType(reference.fields["general.file_type"].contents())
    quant = file_type.name.partition("_")[2]
    with tempfile.TemporaryDirectory() as scratch:
        ours, start = Path(scratch, "ours.gguf"), time.perf_counter()
        convert(args.checkpoint, ours, quant, ignore)
        print(f"Converted {args.checkpoint.name} to {quant} in {time.perf_counter() - start:.1f} s")
        print_differences(GGUFReader(ours), reference)
        our_tokens, our_perplexity = evaluate(ours, args.text.read_bytes(), args.windows)
    tokens, perplexity = evaluate(args.reference, args.text.read_bytes(), args.windows)
    change = our_perplexity / perplexity - 1
    print(f"Token ids: {'the same' if our_tokens == tokens else 'DIFFERENT'} ({len(tokens)})")
    print(f"Perplexity: {our_perplexity:.4f}, reference {perplexity:.4f} ({change:+.2%})")
    return int(our_tokens != tokens or abs(change) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
