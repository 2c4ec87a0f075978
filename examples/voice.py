"""A voice assistant: type a line, and hear the answer. Needs the extra `voice`.

The model and the synthesizer take turns on the same cores. The model writes a phrase and rests
while that becomes sound, and writes the next one while this one plays.
"""

import argparse
import sys

import tenuto
from tenuto.voice import load_voice, loudspeaker, wav_file

SYSTEM = "You are a voice assistant. Answer in two short sentences."


def converse(model, synthesize, play):
    messages = []
    print("Type a question and press Enter. Ctrl-D ends the talk.", file=sys.stderr)
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        with model.chat(messages, system=SYSTEM, temperature=0, max_tokens=80) as reply:
            for phrase in reply.phrases(pause=True):  # nothing is computed inside this loop
                print(phrase, end="", flush=True)
                play(synthesize(phrase))
            messages.append({"role": "assistant", "content": reply.result().text})
        print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2:360m")
    parser.add_argument("--output", metavar="FILE.wav", help="write the sound; do not play it")
    options = parser.parse_args()

    synthesize = load_voice()  # downloaded once
    with tenuto.load(options.model) as model:
        rate = synthesize.sample_rate
        with wav_file(options.output, rate) if options.output else loudspeaker(rate) as play:
            converse(model, synthesize, play)
