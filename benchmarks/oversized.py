"""What four clients who send far too much cost a server, and a fifth who asks for one token.

python benchmarks/oversized.py smollm2:135m
"""

import argparse
import asyncio
import json
import random
import statistics
import time

from served import served

CLIENTS = 4


def texts(size):
    words = __doc__.split()
    prose = " ".join(random.Random(0).choices(words, k=size // 4))
    return {"prose": prose[:size], "spaces": " " * size, "<": "<" * size}


async def timed(client, body):
    began = time.perf_counter()
    reply = await client.post("/api/chat", content=body)
    return time.perf_counter() - began, reply.status_code


def chat(text):
    body = {"model": "m", "messages": [{"role": "user", "content": text}], "stream": False}
    return json.dumps(body | {"options": {"num_predict": 1}}).encode()


async def meanwhile(work, sample):
    samples = [await sample()]
    while not work.done():
        samples.append(await sample())
    return samples


async def main(options):
    with served({"m": options.model}) as server:

        async def megabytes():
            await asyncio.sleep(0.01)
            return server.megabytes()

        async with server.client() as client:
            alone = [(await timed(client, chat("Hi")))[0] for _ in range(21)]
            print(f"Alone, the chat takes {statistics.median(alone):.3f} s.")
            print("| Sent | Status | Slowest refusal | Memory rises by | Slowest chat meanwhile |")
            for name, text in texts(options.size).items():
                body, before = chat(text), server.megabytes()
                crowd = asyncio.gather(*(timed(client, body) for _ in range(CLIENTS)))
                chats, sizes = await asyncio.gather(
                    meanwhile(crowd, lambda: timed(client, chat("Hi"))), meanwhile(crowd, megabytes)
                )
                seconds, statuses = zip(*crowd.result(), strict=True)
                print(
                    f"| {name} | {set(statuses)} | {max(seconds):.2f} s "
                    f"| {max(sizes) - before:.0f} MB | {max(chats)[0]:.2f} s |"
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--size", type=int, default=8_000_000, help="characters in each request")
    asyncio.run(main(parser.parse_args()))
