"""Waves of 200 clients on one server: python benchmarks/crowd.py MODEL [--waves N]

A fifth hang up in mid-answer, and a fifth never read. Every other answer must equal the one that
its prompt and seed get alone, or be a 503. The server is started on loopback, and stopped again.
"""

import argparse
import asyncio
import json
from collections import Counter

from served import served

CLIENTS, KINDS, TOKENS = 200, 25, 16


def body(number):
    options = {"seed": number % KINDS, "num_predict": TOKENS}
    return {"model": "model", "prompt": f"Greet visitor {number % KINDS}.", "options": options}


async def answer(client, number, *, leave=False):
    async with client.stream("POST", "/api/generate", json=body(number)) as reply:
        if reply.status_code != 200:
            return reply.status_code
        text = ""
        async for line in reply.aiter_lines():
            text += json.loads(line)["response"]
            if leave:
                return None
        return text


async def never_read(client, number):
    data = json.dumps(body(number)).encode()
    head = b"POST /api/generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    _, writer = await asyncio.open_connection(client.base_url.host, client.base_url.port)
    writer.transport.pause_reading()
    writer.write(head % len(data) + data)
    return writer


async def waves(server, count):
    async with server.client() as client:
        alone, deaf = [await answer(client, number) for number in range(KINDS)], []

        async def visit(number):
            if number % 5 == 0:
                deaf.append(await never_read(client, number))
                return "never read"
            got = await answer(client, number, leave=number % 5 == 1)
            return {None: "left", 503: "503", alone[number % KINDS]: "right"}.get(got, "WRONG")

        for wave in range(1, count + 1):
            outcomes = Counter(await asyncio.gather(*map(visit, range(CLIENTS))))
            while (health := (await client.get("/health")).json())["running"] + health["queued"]:
                await asyncio.sleep(0.1)
            megabytes = server.process.memory_info().rss / 1e6
            print(f"wave {wave}: {dict(outcomes)}, {megabytes:.0f} MB resident", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--waves", type=int, default=10)
    parser.add_argument("--max-queue", default="100")
    given = parser.parse_args()
    with served({"model": given.model}, max_queue=given.max_queue) as server:
        asyncio.run(waves(server, given.waves))


if __name__ == "__main__":
    main()
