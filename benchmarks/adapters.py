"""A server's memory and speed with a base and its adapters at once, beside the base alone.

python benchmarks/adapters.py BASE ADAPTER [ADAPTER ...]
"""

import argparse
import asyncio
import time

from served import served

from tenuto.store import Store

QUESTION = [{"role": "user", "content": "Write a story about a lighthouse."}]


async def at_once(server, names):
    """The answers, and their tokens per second together."""
    options = {"seed": 1, "num_predict": 100, "ignore_eos": True}
    bodies = [
        {"model": n, "messages": QUESTION, "options": options, "stream": False} for n in names
    ]
    async with server.client() as client:
        started = time.perf_counter()
        replies = await asyncio.gather(*(client.post("/api/chat", json=one) for one in bodies))
    results = [reply.raise_for_status().json() for reply in replies]
    speed = sum(one["eval_count"] for one in results) / (time.perf_counter() - started)
    return [one["message"]["content"] for one in results], speed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base")
    parser.add_argument("adapters", nargs="+")
    arguments = parser.parse_args()
    with served({"base": arguments.base}) as server:
        asyncio.run(at_once(server, ["base"]))  # which loads it
        base_speed = asyncio.run(at_once(server, ["base"] * (1 + len(arguments.adapters))))[1]
        before = server.megabytes()
    with served({"base": arguments.base}) as server:
        store = Store(server.home)
        names = ["base", *(store.adapted(store.find("base"), a).name for a in arguments.adapters)]
        asyncio.run(at_once(server, ["base"]))
        together, speed = asyncio.run(at_once(server, names))
        after = server.megabytes()
        alone = [asyncio.run(at_once(server, [name])) for name in names]
    print(f"Memory: {after:.0f} MB over {before:.0f} MB, {after / before:.3f}")
    print(f"Tokens/s at once: {speed:.0f}, and {base_speed:.0f} with the base for all")
    print("Tokens/s alone:", *(f"{one[1]:.0f}" for one in alone))
    same = sum(text == one[0][0] for text, one in zip(together, alone, strict=True))
    print(f"{same} of {len(names)} give their solo answers, of which {len(set(together))} differ")


if __name__ == "__main__":
    main()
