"""Mixed traffic on one server, for long: python benchmarks/soak.py SMALL LARGE [--minutes 30]

Clients chat, pause, hang up, cancel, use teams and swap models, as visits.py has it. Three in four
ask one of a few stock questions, and the others one that nobody has asked. After each round the
server is brought to one state (both models loaded as a team, caches empty) and measured. At the end
each stock question and a sample of the new ones is asked alone, and the answers must agree.

Unloading a model would free whatever it had leaked. With --no-swaps, one stays loaded throughout.
The exit status is 1 after any fault.
"""

import argparse
import asyncio
import itertools
import random
import re
from collections import Counter, defaultdict
from statistics import linear_regression
from time import monotonic

import httpx
import psutil
import visits
from served import served
from visits import Question, UnexpectedReplyError, Visit

from tenuto.core.events import ignore
from tenuto.core.options import Limits, LoadOptions
from tenuto.hosting.prepared import prepare
from tenuto.store import Store

CONTEXT, PARALLEL = 512, 4  # fewer than the clients, so that some wait
WARM_UP_MINUTES = 6  # a generation that has ended is kept for five
TOLERATED_MEGABYTES = 20  # of growth after that, along the fitted line
# Pools of threads and of children grow on demand, so a late peak may add a few.
TOLERATED = {"threads": 8, "descriptors": 8, "children": 2}
LEFTOVERS = ("generations", "cells", "files")


class Soak:
    def __init__(self, server, given):
        self.server, self.given = server, given
        self.kinds = visits.STEADY | ({} if given.no_swaps else visits.SWAPS)
        self.kinds |= visits.EMBEDDINGS if given.embedder else {}
        self.counts, self.samples = Counter(), []
        self.faults = {name: [] for name in ("wrong", "stuck", "unexpected", "left", "logged")}
        self._told = defaultdict(list)  # by question
        self._random = random.Random(given.seed)
        self._new_numbers = itertools.count(given.questions)
        self._upcoming = self._schedule()

    async def run(self):
        began, seconds = monotonic(), 60 * self.given.minutes / self.given.rounds
        for number in range(1, self.given.rounds + 1):
            async with self.server.client() as http, asyncio.TaskGroup() as clients:
                for client in range(self.given.clients):
                    clients.create_task(self._client(http, client, began + number * seconds))
            async with asyncio.timeout(self.given.deadline), self.server.client() as http:
                self.samples.append(
                    {"minutes": (monotonic() - began) / 60} | await self._rest(http)
                )
            figures = ", ".join(
                f"{round(value, 1)} {name}" for name, value in self.samples[-1].items()
            )
            print(f"{self.counts.total()} visits, {figures}", flush=True)
        self.faults["left"] += leftovers(self.samples)
        self.faults["logged"] += re.findall(r".* ERROR .*|Traceback.*", self.server.log)

    async def check(self):
        """Returns how many answers were compared, and how many were not."""
        new = [question for question in self._told if question.number >= self.given.questions]
        skipped = set(self._random.sample(new, max(0, len(new) - self.given.sample)))
        async with self.server.client() as http:
            for question in sorted(self._told.keys() - skipped, key=lambda asked: asked.model):
                solo = await asyncio.wait_for(visits.solo(http, question), self.given.deadline)
                self.faults["wrong"] += [
                    f"{kind}: {told!r:.400}, but alone {solo!r:.300}"
                    for kind, told in self._told[question]
                    if not told.agrees_with(solo)
                ]
        unchecked = sum(len(self._told[question]) for question in skipped)
        return sum(map(len, self._told.values())) - unchecked, unchecked

    def _schedule(self):
        """Each kind once, so that even the shortest run has them all, and then by their weights."""
        yield from self.kinds
        weights = [weight for weight, _ in self.kinds.values()]
        while True:
            yield from self._random.choices(list(self.kinds), weights)

    async def _client(self, http, client, until):
        while monotonic() < until or self.counts.total() < len(self.kinds):
            kind, route = next(self._upcoming), self._random.choice([visits.OLLAMA, visits.OPENAI])
            is_new, stock = (
                self._random.random() < 0.25,
                self._random.randrange(self.given.questions),
            )
            question = Question(next(self._new_numbers) if is_new else stock)
            self.counts[kind] += 1
            try:
                async with asyncio.timeout(self.given.deadline):
                    told = await self.kinds[kind][1](Visit(http, question, route, f"own{client}"))
            except TimeoutError:
                self.faults["stuck"].append(f"{kind}: {question}")
            except (UnexpectedReplyError, httpx.HTTPError) as error:
                self.faults["unexpected"].append(f"{kind}: {error!r}")
                if self.server.process.poll() is not None:
                    raise SystemExit(f"The server has died:\n{self.server.log[-2000:]}") from None
            else:
                self._told[told.question].append((kind, told))

    def too_late(self):
        """By kind, the visits whose answer had got further than they meant it to."""
        return Counter(kind for kind, told in itertools.chain(*self._told.values()) if told.late)

    async def _rest(self, http):
        """A model's cache is emptied when its last generation goes to disk. The schema is for
        llguidance's tokenizer, whose 22 MB would otherwise come and go with the traffic."""
        call = Visit(http, None).call
        for name in ("small", "embedder") if self.given.embedder else ("small",):
            await call("POST", "/api/generate", model=name, keep_alive=0)
        for cascade in (False, {"small": "small", "threshold": 0}):
            visit = Visit(http, Question(1, schema=True))
            fields = {"cascade": cascade, "draft": "off", "keep_alive": -1, "num_predict": 400}
            async with visit.stream(pause_after_chunk=True, chunking="token", **fields) as chunks:
                await visits.to_the_first_text(chunks)
                await visit.steer("POST", "/pause", release="memory")
                await visit.steer("DELETE")
        stats = await call("POST", "/api/loaded/stats", model="large")
        known = (await call("GET", "/api/generations"))["generations"]
        await call("POST", "/api/generate", model="large", keep_alive="5m")
        return self._usage() | {
            "generations": max(len(known), stats["running"] + stats["queued"] + stats["paused"]),
            "cells": stats["cells_used"],
            "files": sum(path.is_file() for path in self.server.home.glob("paused/**/*")),
        }

    def _usage(self):
        total = self.server.total
        return {
            "MB": self.server.megabytes(),
            "threads": total(psutil.Process.num_threads),
            "descriptors": total(lambda one: one.num_fds() if psutil.POSIX else one.num_handles()),
            "children": total(lambda _: 1) - 1,
        }


def growth(samples):
    """Megabytes a minute, and the minutes over which that was fitted. None after a short run."""
    warm = [sample for sample in samples if sample["minutes"] >= WARM_UP_MINUTES]
    if len(warm) < 3:
        return None
    minutes, megabytes = ([sample[name] for sample in warm] for name in ("minutes", "MB"))
    return linear_regression(minutes, megabytes).slope, minutes[-1] - minutes[0]


def leftovers(samples):
    last, early = samples[-1], samples[: len(samples) // 3 + 1]
    found = [f"{last[name]} {name}" for name in LEFTOVERS if last[name]]
    for name, tolerated in TOLERATED.items():
        if last[name] > (before := max(sample[name] for sample in early)) + tolerated:
            found.append(f"{last[name]} {name}, after at most {before} in the first third")
    if (line := growth(samples)) and line[0] * line[1] > TOLERATED_MEGABYTES:
        found.append(f"{line[0] * line[1]:.0f} MB more than after the warm-up")
    return found


def memory_limit(models):
    """Enough for them as a team, and so too little for a second copy of the small one."""
    options, limits = LoadOptions(threads=1, context=CONTEXT), Limits(parallel=PARALLEL)
    plans = [prepare(Store().resolve(model), options, limits, ignore).plan() for model in models]
    return sum(plan.main.least_bytes(2 * CONTEXT, plan.budget_bytes) for plan in plans)


def report(soak, log, checked, unchecked):
    late = soak.too_late()
    print(f"\n{'':28}{'visits':>7}{'too late':>10}")
    for kind in soak.kinds:
        print(f"{kind:28}{soak.counts[kind]:7}{late[kind] or '':>10}")
    print(f"{'all':28}{soak.counts.total():7}{late.total():10}\n")
    print(f"Models were loaded {log.count(' Loaded ')} times, resized {log.count(' Resized ')}.")
    for warning, count in Counter(re.findall(r" WARNING (.*)", log)).most_common(5):
        print(f"The server warned {count} times: {warning}")
    print(f"{checked} answers were compared with solo ones; {unchecked} to new prompts were not.")
    if line := growth(soak.samples):
        print(f"Resident memory: {line[0]:+.2f} MB a minute over the last {line[1]:.0f} minutes.")
    for name, faults in soak.faults.items():
        print(f"{name}: {len(faults)}", *faults[:10], sep="\n  ")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("small")
    parser.add_argument("large")
    swaps = parser.add_mutually_exclusive_group()  # an embedder evicts the team
    swaps.add_argument("--embedder")
    swaps.add_argument("--no-swaps", action="store_true")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--deadline", type=float, default=120, help="seconds for one visit")
    parser.add_argument("--rounds", type=int, help="default: one a minute")
    parser.add_argument("--threads", type=int)
    counts = {"clients": 8, "questions": 12, "sample": 100, "seed": 0}
    for name, default in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args(arguments)
    given.rounds = given.rounds or max(1, round(given.minutes))

    models = {
        name: model for name in ("small", "large", "embedder") if (model := vars(given)[name])
    }
    flags = {"memory_limit": memory_limit([given.small, given.large]), "threads": given.threads}
    with served(models, context=CONTEXT, parallel=PARALLEL, prompt_cache="1GB", **flags) as server:
        soak = Soak(server, given)
        asyncio.run(soak.run())
        report(soak, server.log, *asyncio.run(soak.check()))
    return int(any(soak.faults.values()))


if __name__ == "__main__":
    raise SystemExit(main())
