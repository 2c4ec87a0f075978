"""What the prompt cache saves, and that nothing done to it changes a token.

python benchmarks/prompt_cache.py restart MODEL     a long prompt, in a new process and a new server
python benchmarks/prompt_cache.py visitors MODEL    many more conversations than slots
python benchmarks/prompt_cache.py kills MODEL       kill -9 while it writes
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from served import served

import tenuto
from tenuto.store import Store

WORDS = [
    "the",
    "of",
    "a",
    "to",
    "in",
    "is",
    "was",
    "for",
    "on",
    "with",
    "as",
    "by",
    "at",
    "from",
    "that",
    "it",
    "river",
    "town",
    "road",
    "house",
    "garden",
    "market",
    "letter",
    "winter",
    "morning",
    "doctor",
    "teacher",
    "train",
    "bridge",
    "harbour",
    "found",
    "built",
    "carried",
    "opened",
    "old",
    "new",
    "small",
    "quiet",
    "early",
    "late",
    "north",
    "south",
]
ASK = {"temperature": 0, "max_tokens": 16, "seed": 1}


def text_of(words, seed):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def token_ids(count, seed):
    return random.Random(seed).choices(range(300, 20_000), k=count)


def timed(model, prompt):
    began = time.perf_counter()
    reply = model.complete(prompt, ignore_eos=True, logprobs=True, **ASK)
    next(event for event in reply.events() if isinstance(event, tenuto.Text))
    seconds, result = time.perf_counter() - began, reply.result()
    said = [[entry.token, entry.logprob] for entry in result.logprobs]
    return {"seconds": seconds, "cached": result.timings.cache_n, "said": said}


def child(options):
    began = time.perf_counter()
    with tenuto.load(options.model, draft="off", progress=False) as model:
        loading = time.perf_counter() - began
        answer = timed(model, token_ids(options.tokens, options.seed))
        print(json.dumps(answer | {"loading": loading}), flush=True)


def start_child(options, home, seed):
    words = ["child", options.model, f"--tokens={options.tokens}", f"--seed={seed}"]
    environment = os.environ | {"TENUTO_HOME": str(home), "TENUTO_PROMPT_CACHE": ""}
    return subprocess.Popen(
        [sys.executable, __file__, *words], env=environment, stdout=subprocess.PIPE
    )


def in_a_process(options, home, seed):
    with start_child(options, home, seed) as process:
        return json.loads(process.stdout.readline())


def in_a_server(options, home, seed):
    with served({"m": options.model}, home, prompt_cache="10GB") as server:
        began = time.perf_counter()
        with tenuto.connect(server.url, "m", draft="off", progress=False) as model:
            loading = time.perf_counter() - began
            return timed(model, token_ids(options.tokens, seed)) | {"loading": loading}


def files_of(home):
    return [path for path in Path(home).glob("prompts/*/*") if path.name != "model.json"]


def drop_from_ram(files):
    """So that they come from the disk, as after a reboot."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart(options):
    for seed in range(options.rounds):
        for name, run in (("process", in_a_process), ("server", in_a_server)):
            with TemporaryDirectory() as home:
                first = run(options, Path(home), seed)
                drop_from_ram(files := files_of(home))
                megabytes = sum(path.stat().st_size for path in files) / 1e6
                again = run(options, Path(home), seed)
            print(
                f"A new {name}: {again['cached']} of {options.tokens} cached, in "
                f"{megabytes:.0f} MB; first token after {again['seconds']:.2f} s for "
                f"{first['seconds']:.1f} s ({first['seconds'] / again['seconds']:.0f} times "
                f"sooner), and a load of {again['loading']:.1f} s; "
                f"same tokens and logprobs: {again['said'] == first['said']}",
                flush=True,
            )


def kills(options):
    """Each process is killed once it has written another share of the files."""
    with TemporaryDirectory() as home:
        right = in_a_process(options, home, 0)["said"]
        whole = len(files_of(home))
    wrong, found = 0, []
    for number in range(options.rounds):
        with TemporaryDirectory() as home:
            with start_child(options, home, 0) as process:
                while len(files_of(home)) <= whole * number // options.rounds:
                    time.sleep(0.0002)
                process.kill()
            found.append(f"{len(files_of(home))}{'*' * any(Path(home).glob('prompts/*/*.tmp'))}")
            after, healed = (in_a_process(options, home, 0) for _ in range(2))
        wrong += not after["said"] == healed["said"] == right
        wrong += healed["cached"] < options.tokens * 0.9
    print(f"Files of {whole} at each kill (* if one was half written): {', '.join(found)}")
    print(f"Later runs that were wrong, or whose cache did not recover: {wrong}")
    sys.exit(bool(wrong))


async def visit(client, places, messages):
    async with places:
        body = {"model": "m", "messages": messages, **ASK}
        reply = (await client.post("/v1/chat/completions", json=body)).raise_for_status().json()
    return reply["choices"][0]["message"], reply["usage"]["prompt_tokens"], reply["timings"]


async def crowd(options, prompt_cache):
    flags = {"prompt_cache": prompt_cache, "memory_limit": options.memory_limit, "parallel": 64}
    chats = [[{"role": "user", "content": text_of(options.words, n)}] for n in range(options.count)]
    more, places, peaks = {"role": "user", "content": "Go on."}, asyncio.Semaphore(64), []
    with served({"m": options.model}, **flags) as server:

        async def watch():
            while True:
                peaks.append(server.megabytes())
                await asyncio.sleep(0.2)

        async with server.client() as client:
            watching = asyncio.create_task(watch())
            first = await asyncio.gather(*(visit(client, places, chat) for chat in chats))
            began = time.perf_counter()
            turns = ([*chat, one[0], more] for chat, one in zip(chats, first, strict=True))
            second = await asyncio.gather(*(visit(client, places, turn) for turn in turns))
            seconds, kept = time.perf_counter() - began, (await client.get("/api/ps")).json()
            watching.cancel()
    pairs = zip(first, second, strict=True)
    hits = sum(timings["cache_n"] >= prompt for (_, prompt, _), (*_, timings) in pairs)
    read = statistics.mean(timings["prompt_n"] for *_, timings in second)
    ram, disk = (kept["prompt_cache"][place] / 1e6 for place in ("ram", "disk"))
    print(
        f"--prompt-cache {prompt_cache}: {hits} of {options.count} second turns from the cache, "
        f"{read:.0f} tokens read for each, {seconds:.0f} s for all; at most {max(peaks):.0f} MB "
        f"resident; {ram:.0f} MB of copies in RAM and {disk:.0f} MB on disk",
        flush=True,
    )
    return [message for message, *_ in second]


def visitors(options):
    with_it, without = (asyncio.run(crowd(options, size)) for size in ("10GB", "off"))
    print(f"Answers that differ: {sum(a != b for a, b in zip(with_it, without, strict=True))}")


if __name__ == "__main__":
    runs = {run.__name__: run for run in (restart, visitors, kills, child)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("what", choices=runs)
    parser.add_argument("model", type=lambda name: str(Store().resolve(name).path))
    parser.add_argument("--tokens", type=int, default=4000, help="of the long prompt")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=500, help="of visitors")
    parser.add_argument("--words", type=int, default=60, help="of each one's first message")
    parser.add_argument("--memory-limit", default="1GB")
    given = parser.parse_args()
    runs[given.what](given)
