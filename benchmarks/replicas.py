"""What one and two replicas serve, with a thread each, beside servers without Ray.

    unshare --net --map-root-user sh -c 'ip link set lo up && python benchmarks/replicas.py MODEL'

Visitors take two turns each, 16 at a time for each core. The rounds alternate.
"""

import argparse
import asyncio
import json
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from statistics import median

import psutil
from served import served

SETUPS = {
    "one server": [{}],
    "two servers": [{}, {}],
    "one replica": [{"replicas": 1}],
    "two replicas": [{"replicas": 2}],
}
TOKENS = 64
_AT_ONCE = 16


async def visit(client, number, salt):
    """Its answers, and whether its second turn found the first."""
    messages, answers, lengths = [], [], []
    options = {"seed": number, "num_predict": TOKENS, "ignore_eos": True, "draft": "off"}
    for question in (f"Tell me about the number {number}.", "Go on."):
        messages.append({"role": "user", "content": question})
        body = {
            "model": "m",
            "messages": messages,
            "options": options,
            "cache_salt": f"{salt} {number}",
        }
        async with client.stream("POST", "/api/chat", json=body) as reply:
            chunks = [json.loads(line) async for line in reply.aiter_lines()]
        answers.append("".join(chunk["message"]["content"] for chunk in chunks))
        messages.append({"role": "assistant", "content": answers[-1]})
        lengths.append(chunks[-1]["timings"])
    return answers, lengths[1]["cache_n"] >= lengths[0]["prompt_n"]


async def crowd(servers, visitors, salt):
    clients = [server.client() for server in servers]
    started = time.perf_counter()
    visits = await asyncio.gather(
        *(visit(clients[n % len(clients)], n, salt) for n in range(visitors))
    )
    return visits, 2 * TOKENS * visitors / (time.perf_counter() - started)


def cpu_seconds():
    """Of all the processes here, idle servers' too, by what they are."""
    seconds = Counter(clients=sum(psutil.Process().cpu_times()[:2]))
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            line = " ".join(process.cmdline())
            kind = "fronts" if "--replicas" in line else "Ray" if "ray" in line else "models"
            seconds["models" if "ServeReplica" in line else kind] += sum(process.cpu_times()[:2])
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    speeds, visits, spent = defaultdict(list), defaultdict(list), defaultdict(Counter)
    with ExitStack() as running:
        common = {"threads": 1, "preload": "m", "memory_limit": "3GB"}
        setups = {
            name: [
                running.enter_context(served({"m": arguments.model}, **common, **own))
                for own in each
            ]
            for name, each in SETUPS.items()
        }
        for servers in setups.values():
            asyncio.run(crowd(servers, 2, "warm"))
        for salt in range(arguments.rounds):
            for name, servers in setups.items():
                visitors = _AT_ONCE * (2 if name.startswith("two") else 1)
                before = cpu_seconds()
                done, speed = asyncio.run(crowd(servers, visitors, salt))
                spent[name] += cpu_seconds() - before
                speeds[name].append(speed)
                visits[name] += [(n, *one) for n, one in enumerate(done)]
        memory = {name: sum(one.megabytes() for one in servers) for name, servers in setups.items()}
    expected = {n: answers for n, answers, _ in visits["two servers"]}
    for name, own in speeds.items():
        same = sum(answers == expected[n] for n, answers, _ in visits[name])
        cached = sum(is_cached for *_, is_cached in visits[name])
        print(
            f"{name}: {median(own):.0f} tokens/s, {memory[name]:.0f} MB. Of {len(visits[name])} "
            f"visitors, {same} got the same answers and {cached} found their cache."
        )
        total = spent[name].total()
        cores = total / sum(2 * TOKENS * len(visits[name]) / len(own) / speed for speed in own)
        shares = (f"{kind} {part / total:.0%}" for kind, part in spent[name].items())
        print(f"  {cores:.2f} cores:", ", ".join(shares))
    for many, one in (
        ("two replicas", "one replica"),
        ("two servers", "one server"),
        ("two replicas", "two servers"),
    ):
        ratios = sorted(a / b for a, b in zip(speeds[many], speeds[one], strict=True))
        print(f"{many} over {one}: {median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()
