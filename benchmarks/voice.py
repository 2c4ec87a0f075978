"""Time to first audio, and gaps in playback: python benchmarks/voice.py MODEL

Three ways to speak the same answers, in alternating order. The model and the synthesizer are real.
The loudspeaker is a clock: each piece plays when it is ready and the one before it has ended.
"""

import argparse
import itertools
import time
from statistics import median

import tenuto
from tenuto.voice import load_voice

QUESTIONS = [
    "Why is the sky blue?",
    "Tell me a short story about a fox.",
    "How do I boil an egg?",
    "What is the difference between weather and climate?",
]
WAYS = {
    "taking turns": lambda reply: reply.phrases(pause=True),
    "both at once": lambda reply: reply.phrases(),
    "generating first": lambda reply: list(reply.phrases()),
}


def speak(phrases, synthesize, started):
    """Seconds to the first audio, of gaps, and of sound."""
    first, ends_at, gaps, sound = None, 0.0, 0.0, 0.0
    for phrase in phrases:
        seconds = len(synthesize(phrase)) / 2 / synthesize.sample_rate
        now = time.perf_counter() - started
        if first is None:
            first = ends_at = now
        gaps += max(0, now - ends_at)
        ends_at, sound = max(now, ends_at) + seconds, sound + seconds
    return first, gaps, sound


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model")
    parser.add_argument("--voice", default="en_US-ljspeech-medium")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--max-tokens", type=int, default=80)
    arguments = parser.parse_args()

    runs = {way: [] for way in WAYS}
    with tenuto.load(arguments.model, draft="off") as model:
        synthesize = load_voice(arguments.voice, model.threads)
        model.chat("Hello", max_tokens=4).result()  # each run finds the system prompt cached
        for number, question in enumerate(QUESTIONS * arguments.rounds):
            model.chat(question, max_tokens=1).result()  # and, so that none is first, the question
            for way in itertools.islice(itertools.cycle(WAYS), number, number + len(WAYS)):
                started = time.perf_counter()
                reply = model.chat(question, seed=number, max_tokens=arguments.max_tokens)
                runs[way].append(speak(WAYS[way](reply), synthesize, started))

    soonest = [min(runs, key=lambda way: runs[way][i][0]) for i in range(number + 1)]
    for way, results in runs.items():
        firsts, gaps, sound = zip(*results, strict=True)
        print(
            f"{way:17} first audio after {median(firsts):.2f} s "
            f"(soonest in {soonest.count(way)} of "
            f"{len(soonest)}); gaps {sum(gaps):.2f} s in {sum(sound):.0f} s of sound"
        )


if __name__ == "__main__":
    main()
