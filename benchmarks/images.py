"""Asks about ten drawn pictures, and times the first token beside llama.cpp's own image path.

    python benchmarks/images.py HuggingFaceTB/SmolVLM-256M-Instruct [--python WITH_TRANSFORMERS]

llama.cpp is the installed library, driven as llama-server does it, on the same two files. With
`--python`, transformers answers too, which takes minutes.
"""

import argparse
import ctypes
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import llama_cpp
from llama_cpp import mtmd_cpp as mtmd
from pictures import draw

import tenuto
from tenuto.store import Store

REFERENCE = """
import json, sys, torch
from transformers import AutoModelForImageTextToText, AutoProcessor
repo, questions = json.load(sys.stdin)
processor = AutoProcessor.from_pretrained(repo)
model = AutoModelForImageTextToText.from_pretrained(repo, dtype=torch.float32)
for path, question in questions.items():
    parts = [{"type": "image", "path": path}, {"type": "text", "text": question}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": parts}],
        add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",
    )
    tokens = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0]
    print(repr(processor.decode(tokens[inputs.input_ids.shape[1]:], skip_special_tokens=True)))
"""


class LlamaCpp:
    def __init__(self, entry, threads):
        weights = llama_cpp.llama_model_load_from_file(
            bytes(entry.path), llama_cpp.llama_model_default_params()
        )
        params, own = llama_cpp.llama_context_default_params(), mtmd.mtmd_context_params_default()
        params.n_ctx, params.n_threads, params.n_threads_batch = 4096, threads, threads
        own.n_threads, own.print_timings = threads, False
        self.context = llama_cpp.llama_init_from_model(weights, params)
        self.encoder = mtmd.mtmd_init_from_file(bytes(entry.projector), weights, own)

    def seconds(self, path, question):
        """It reads the picture and the question, without the template's few tokens."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        started, chunks = time.perf_counter(), mtmd.mtmd_input_chunks_init()
        prompt = mtmd.mtmd_default_marker() + question.encode()
        bitmap = mtmd.mtmd_helper_bitmap_init_from_file(self.encoder, path.encode(), False)
        text = ctypes.byref(mtmd.mtmd_input_text(prompt, len(prompt), True, True))
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
        assert mtmd.mtmd_tokenize(self.encoder, chunks, text, bitmaps, 1) == 0
        read = ctypes.byref(llama_cpp.llama_pos())
        assert not mtmd.mtmd_helper_eval_chunks(
            self.encoder, self.context, chunks, 0, 0, 2048, True, read
        )
        llama_cpp.llama_get_logits(self.context)
        return time.perf_counter() - started


def ask(model, messages):
    """The seconds until the first token, and the result."""
    started = time.perf_counter()
    reply = model.chat(messages, temperature=0, repeat_penalty=1, max_tokens=24)
    next(iter(reply), None)
    return time.perf_counter() - started, reply.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repo")
    parser.add_argument("--python")
    parser.add_argument("--rounds", type=int, default=5, help="pictures that llama.cpp reads too")
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder, tenuto.load(arguments.repo, prompt_cache="off") as model:
        questions, pairs = draw(Path(folder)), []
        peer = LlamaCpp(Store().resolve(arguments.repo), model.threads)
        for path, question in questions.items():
            messages = [{"role": "user", "content": question, "images": [path]}]
            model.count_tokens(messages)  # which loads the encoder
            seconds, result = ask(model, messages)
            messages += [{"role": "assistant", "content": result.text.strip()}]
            again, second = ask(model, [*messages, {"role": "user", "content": "Why?"}])
            print(
                f"{Path(path).stem}: {question} {result.text!r} after {seconds:.1f} s. The next "
                f"turn reads {second.timings.prompt_n} tokens, in {again:.2f} s."
            )
            if len(pairs) < arguments.rounds:
                pairs.append((seconds, peer.seconds(path, question)))
        ratios = sorted(theirs / ours for ours, theirs in pairs)
        ours, theirs = map(median, zip(*pairs, strict=True))
        print(f"First token: {ours:.1f} s, and llama.cpp {theirs:.1f} s")
        print(f"Ratio: {median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")
        sys.stdout.flush()
        if arguments.python:
            request = json.dumps([arguments.repo, questions])
            subprocess.run(
                [arguments.python, "-c", REFERENCE], input=request, text=True, check=True
            )


if __name__ == "__main__":
    main()
