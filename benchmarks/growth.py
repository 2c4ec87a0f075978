"""Time and memory at the usual size and at ten times that: python benchmarks/growth.py MODEL

The sizes are a prompt's length, a conversation's messages, and the clients that ask at once. They
are timed in turn, each on a model that was just loaded, with prompts that no cache has.

A model's attention grows with the square of a prompt by nature. So each size is also asked with
`max_tokens` 0, for which the server does all its own work on a request and the model none.
"""

import argparse
import asyncio
import random
from collections import defaultdict
from functools import partial
from statistics import median
from time import perf_counter

from served import served

FACTOR = 10
WORDS = "the river runs past an old mill and under two stone bridges to a quiet bay".split()  # noqa: SIM905

_random = random.Random(0)


def conversation(count, words):
    """It ends with the user's turn."""
    roles = ("assistant", "user")
    return [
        {"role": roles[(count - n) % 2], "content": " ".join(_random.choices(WORDS, k=words))}
        for n in range(count)
    ]


# For each thing that grows: its usual size, and the conversations of a size.
SIZES = {
    "words": (400, lambda size: [conversation(1, size)]),
    "messages": (20, lambda size: [conversation(size, 12)]),
    "clients": (8, lambda size: [conversation(1, 12) for _ in range(size)]),
}


async def post(http, path, **body):
    reply = await http.post(path, json={"model": "model", **body})
    if reply.is_error or '"error"' in reply.text:
        raise SystemExit(f"The server answered: {reply.text[-300:]}")


async def ask(http, conversations, tokens):
    settings = {"max_tokens": tokens, "ignore_eos": True, "draft": "off", "truncate": False}
    path = "/v1/chat/completions"
    await asyncio.gather(
        *(post(http, path, messages=one, stream=True, **settings) for one in conversations)
    )


async def timed(server, work):
    """Seconds, the server's CPU seconds, and the most megabytes that it had beyond its start's."""
    began, cpu_began, megabytes = perf_counter(), server.cpu_seconds(), [server.megabytes()]
    task = asyncio.ensure_future(work)
    while not task.done():
        await asyncio.wait([task], timeout=0.1)
        seconds = perf_counter() - began
        megabytes.append(server.megabytes())
    task.result()
    return seconds, server.cpu_seconds() - cpu_began, max(megabytes) - megabytes[0]


async def measure(server, http, conversations, given):
    async def without_the_model(batches):
        for batch in batches:
            await ask(http, batch, 0)

    await post(http, "/api/generate", keep_alive=0)
    await ask(http, [conversation(1, 1)], 1)
    seconds, cpu_seconds, megabytes = await timed(server, ask(http, conversations(), given.tokens))
    # The system counts CPU time in hundredths of a second, and this takes less.
    batches = [conversations() for _ in range(given.repeats)]
    own_seconds, own_cpu_seconds, _ = await timed(server, without_the_model(batches))
    return {
        "s": seconds,
        "CPU s": cpu_seconds,
        "peak MB": megabytes,
        "own ms": 1000 * own_seconds / given.repeats,
        "own CPU ms": 1000 * own_cpu_seconds / given.repeats,
    }


async def rounds(server, given):
    found = defaultdict(list)
    async with server.client() as http:
        for turn in range(given.rounds):
            for name, (_, make) in SIZES.items():
                for factor in (1, FACTOR)[:: -1 if turn % 2 else 1]:
                    size = vars(given)[name] * factor
                    figures = await measure(server, http, partial(make, size), given)
                    found[name, factor].append(figures)
    return found


def lines(found, given):
    """Medians, and the median and the range of each round's ratio."""
    for name in SIZES:
        usual, large, size = found[name, 1], found[name, FACTOR], vars(given)[name]
        yield f"{name:14}{size:9}{size * FACTOR:9}"
        for figure in usual[0]:
            few, many = ([own[figure] for own in side] for side in (usual, large))
            line = f"  {figure:12}{median(few):9.2f}{median(many):9.2f}"
            if ratios := [b / a for a, b in zip(few, many, strict=True) if a > 0]:
                line += f"{median(ratios):7.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"
            yield line


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int)
    counts = {"rounds": 5, "tokens": 16, "repeats": 20}
    for name, default in (counts | {name: usual for name, (usual, _) in SIZES.items()}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args(arguments)
    with served({"model": given.model}, context=8192, threads=given.threads) as server:
        print(*lines(asyncio.run(rounds(server, given)), given), sep="\n")


if __name__ == "__main__":
    main()
