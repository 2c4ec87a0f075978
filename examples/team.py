"""Two models write one answer: the small one what it is sure of, and the large one the rest."""

import argparse
from itertools import groupby

import tenuto

QUESTION = "Why is the sky blue? Answer in two sentences."

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="smollm2:360m", help="has the last word")
parser.add_argument("--small", default="smollm2:135m")
options = parser.parse_args()

with tenuto.load(tenuto.Team([options.small, options.model])) as team:
    reply = team.chat(QUESTION, temperature=0, max_tokens=60)
    written = (event for event in reply.events() if isinstance(event, tenuto.Text))
    for writer, events in groupby(written, key=lambda event: event.model):
        print(f"{writer:>16} | {''.join(event.text for event in events)!r}")

    result = reply.result()
    print(f"\n{result.text}\n")
    for writer, count in result.tokens_by_model.items():
        print(f"{writer} wrote {count} tokens")
