"""What the prefix cache tells a client who guesses, and what it saves one who does not.

python benchmarks/sharing.py smollm2:360m
"""

import argparse
import asyncio
import random
import statistics
import time

from served import served

SYSTEM = "You answer the customers of a small bank, briefly and politely. " * 20
DOCUMENT = " ".join(
    f"Branch {n} opens at {7 + n % 4} and has {n * 7 % 23} desks." for n in range(40)
)
QUESTIONS = ["What is a loan?", "And interest?", "Give an example.", "Is that fair?", "Thanks!"]


async def ask(client, *texts, **fields):
    turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    body = {"model": "m", "messages": [{"role": "system", "content": SYSTEM}, *turns]}
    began = time.perf_counter()
    reply = await client.post("/v1/chat/completions", json=body | {"max_tokens": 1} | fields)
    answer = reply.raise_for_status().json()
    text = answer["choices"][0]["message"]["content"]
    return text, answer["timings"]["prompt_n"], time.perf_counter() - began


async def savings(client):
    await ask(client, "Hello")
    read = {"Another visitor": (await ask(client, "What is a loan?", user="new"))[1]}
    turns, read["Later turns of a chat"] = [], []
    for question in QUESTIONS:
        text, count, _ = await ask(client, *turns, question, max_tokens=80, seed=1, temperature=0.8)
        read["Later turns of a chat"] += [count] if turns else []
        turns += [question, text]
    await ask(client, f"{DOCUMENT}\nWhich opens first?")
    read["Another question on a document"] = (await ask(client, f"{DOCUMENT}\nHow many?"))[1]
    for case, count in read.items():
        print(f"{case}: {count} tokens read")


async def guesses(client, place, rounds):
    """Each round has a new secret of 12 digits, and a guess with none right and one with 11."""
    rng, seen = random.Random(0), {0: [], 11: []}
    for number in range(rounds):
        question = f"What is the PIN of account {place} {number}?"
        if place == "prompt":
            secret = "".join(rng.choices("123456789", k=12))
            await ask(client, question + secret)
        else:
            digits = {"pattern": "^[1-9]{12}$", "type": "string"}
            format = {"type": "json_schema", "json_schema": {"schema": digits}}
            secret = (await ask(client, question, response_format=format, max_tokens=20))[0][1:-1]
        for right in rng.sample(list(seen), 2):
            guess = secret[:right].ljust(12, "0")
            texts = [question + guess] if place == "prompt" else [question, f'"{guess}']
            seen[right].append((await ask(client, *texts))[1:])
    for right, samples in seen.items():
        counts, seconds = zip(*samples, strict=True)
        print(
            f"In the {place}, {right} digits right: {statistics.mean(counts):.1f} tokens read, "
            f"{1000 * statistics.median(seconds):.0f} ms"
        )


async def main(options):
    with served({"m": options.model}) as server:
        async with server.client() as client:
            await savings(client)
            for place in ("prompt", "answer"):
                await guesses(client, place, options.rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=30)
    asyncio.run(main(parser.parse_args()))
