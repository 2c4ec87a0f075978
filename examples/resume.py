"""Run this twice. The first process begins a story and saves it, and the second finishes it.

The story is the very one that a single process would have written.
"""

import argparse
from pathlib import Path

import tenuto

OPENING = "Once upon a time, a lighthouse keeper"
SAVED = Path("story.tenuto")


def begin(name):
    with tenuto.load(name) as model:
        reply = model.complete(OPENING, max_tokens=80, seed=1)
        first = next(reply.phrases(pause=True))  # and here it stays paused
        reply.save(SAVED)  # the tokens, the settings, the seed and the KV cache
    print(f"{OPENING}{first}\n\nSaved in {SAVED}. Run this again for the rest.")


def finish():
    print(OPENING, end="")
    for text in tenuto.restore(SAVED):  # it loads the model, and gives the text from its start
        print(text, end="", flush=True)
    print()
    SAVED.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2:360m")
    options = parser.parse_args()

    if SAVED.exists():
        finish()
    else:
        begin(options.model)
