"""Time to first audio, and gaps in playback: python benchmarks/voice.py MODEL

Three ways to speak the same answers, in alternating order. The model and the synthesizer are real.
The loudspeaker is a clock: each piece plays when it is ready and the one before it has ended.

With --listening, it times long questions that are read as they are spoken, and only at their end.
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
LONG_QUESTIONS = [  # of 40 words
    "I am planning a trip to the mountains with my two children next weekend, and the forecast "
    "says that it might rain on Sunday, so could you tell me what we should pack for a long day "
    "of walking outside?",
    "My neighbour gave me a big bag of green tomatoes from her garden yesterday, and I have never "
    "cooked with them before, so what is a simple dish that I could make tonight without going to "
    "the shop again first?",
    "The old laptop that I use for work has become very slow over the last few months, especially "
    "when I have many browser tabs open, so what would you try first before I go out and buy a "
    "new one?",
]
WORDS_PER_SECOND = 2.5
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


def transcripts(question):
    """As a recognizer gives them: it gets every seventh word wrong, until it has heard the next."""
    words = question.split()
    for count in range(1, len(words) + 1):
        last = "um" if count % 7 == 0 else words[count - 1]
        yield " ".join([*words[: count - 1], last])


def listen(model, synthesize, question, user, *, ahead):
    """Seconds from the last word to the first audio, and the first phrase. No pause follows that
    word, so it is never read ahead."""
    model.chat("Hello", max_tokens=1, user=user).result()  # the system prompt is cached
    for heard in list(transcripts(question))[:-1] if ahead else ():
        model.prepare(heard, user=user)
        time.sleep(1 / WORDS_PER_SECOND)
    started = time.perf_counter()
    with model.chat(question, temperature=0, user=user) as reply:
        synthesize(phrase := next(reply.phrases(pause=True)))
    return time.perf_counter() - started, phrase


def compare_listening(model, synthesize, rounds):
    pairs = []
    for number, question in enumerate(LONG_QUESTIONS * rounds):
        order = (False, True) if number % 2 else (True, False)
        heard = {a: listen(model, synthesize, question, f"{number} {a}", ahead=a) for a in order}
        assert heard[True][1] == heard[False][1]
        pairs.append((heard[True][0], heard[False][0]))
    ratios, (ahead, at_end) = [a / b for a, b in pairs], map(median, zip(*pairs, strict=True))
    print(
        f"First audio after {ahead:.2f} s, for {at_end:.2f} s without reading ahead: "
        f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def compare_ways(model, synthesize, rounds, max_tokens):
    runs = {way: [] for way in WAYS}
    for number, question in enumerate(QUESTIONS * rounds):
        model.chat(question, max_tokens=1).result()  # so that every way finds it cached
        for way in itertools.islice(itertools.cycle(WAYS), number, number + len(WAYS)):
            started = time.perf_counter()
            reply = model.chat(question, seed=number, max_tokens=max_tokens)
            runs[way].append(speak(WAYS[way](reply), synthesize, started))

    soonest = [min(runs, key=lambda way: runs[way][i][0]) for i in range(number + 1)]
    for way, results in runs.items():
        firsts, gaps, sound = zip(*results, strict=True)
        print(
            f"{way:17} first audio after {median(firsts):.2f} s "
            f"(soonest in {soonest.count(way)} of "
            f"{len(soonest)}); gaps {sum(gaps):.2f} s in {sum(sound):.0f} s of sound"
        )


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model")
    parser.add_argument("--voice", default="en_US-ljspeech-medium")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--max-tokens", type=int, default=80)
    parser.add_argument("--listening", action="store_true")
    arguments = parser.parse_args()

    with tenuto.load(arguments.model, draft="off", prompt_cache="off") as model:
        synthesize = load_voice(arguments.voice, model.threads)
        synthesize(model.chat("Hello", max_tokens=4).result().text)
        if arguments.listening:
            compare_listening(model, synthesize, arguments.rounds)
        else:
            compare_ways(model, synthesize, arguments.rounds, arguments.max_tokens)


if __name__ == "__main__":
    main()
