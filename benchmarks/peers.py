"""Tenuto beside llama.cpp, ik_llama.cpp and the hardware's limit: python benchmarks/peers.py MODEL

The contenders take turns, and a ratio is the median of the rounds' ratios. Tenuto's prompts and
generation go through the public API; all else is bare calls. Stock is the pinned llama.cpp, with
the better of flash attention on and off, and its deep cache is copies of 256 computed cells.
In a step of 4 or 8 the peer computes logits for the last token only, and the others for all.
"""

import argparse
import json
import shlex
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import limits
import llama_cpp
import results

from tenuto.backend import kernels
from tenuto.core.errors import EngineError, TenutoError
from tenuto.core.model import Span
from tenuto.core.options import LoadOptions
from tenuto.diagnose.bench.process import Process
from tenuto.diagnose.bench.runners import SHORT_PROMPT, ApiRunner, DecodeRunner
from tenuto.formats.header import read_header
from tenuto.hardware.cpu import default_threads, processor_name
from tenuto.memory.placement import Placement

# The rows that one start of the peer can do, and one process of Tenuto's.
GROUPS = (("generation", "prompt"), ("steps4", "steps8"), ("depth",))
COPIED_CELLS = 256  # libllama rounds a context up to a multiple of this, so whole copies fit


@dataclass(frozen=True)
class Task:
    """`steps` steps of `size` tokens, after `depth` others."""

    name: str
    method: str  # of a contender
    depth: int
    size: int
    steps: int

    @property
    def tokens(self):
        return self.size * self.steps

    def call(self, steps):
        return {
            "prompt": ("prompt", self.size),
            "generate": ("generate", self.depth, steps),
            "steps": ("steps", self.depth, self.size, steps),
        }[self.method]

    @property
    def warm_up(self):
        """Touches the weights, and leaves in the cache what the task starts from."""
        return ("generate", 1, 1) if self.method == "prompt" else self.call(1)


def all_tasks(tokens, prompt, depth):
    return {
        "generation": Task("Generation", "generate", SHORT_PROMPT, 1, tokens),
        "prompt": Task(f"Prompt of {prompt}", "prompt", 0, prompt, 1),
        "steps4": Task("Steps of 4", "steps", 0, 4, tokens // 4),
        "steps8": Task("Steps of 8", "steps", 0, 8, tokens // 8),
        "depth": Task(f"Generation at depth {depth}", "generate", depth, 1, tokens),
    }


class CopyingRunner(DecodeRunner):
    """Makes a deep cache of copies of its start, in far less time, if the model keeps all cells."""

    def _slots(self):
        return 2 if self._weights.remembered_tokens is None else 1

    def _fill(self, tokens):
        copies = self._slots() > 1 and len(tokens) > COPIED_CELLS
        super()._fill(tokens[:COPIED_CELLS] if copies else tokens)
        if copies:
            self._repeat(len(tokens))
            self._depth, last = len(tokens), self._model.rewind(0, len(tokens) - 1)
            self._time([Span(0, last, tokens[last:], 1)])

    def _repeat(self, total):
        """Copies the cells of slot 0 to later positions, by way of slot 1, until there are at least
        `total`. The next step rotates their keys to match."""
        model = self._model
        memory, cells = llama_cpp.llama_get_memory(model.pointer), model.export(0)
        for start in range(COPIED_CELLS, total, COPIED_CELLS):
            if not model.adopt(1, cells):
                raise EngineError(f"The cache has no room for {total} cells. Enlarge the context.")
            llama_cpp.llama_memory_seq_add(memory, 1, -1, -1, start)
            model.fork(1, 0)
            model.rewind(1, 0)


# A contender is a function that does the tasks once, and yields (task, variant, tokens a second).


@contextmanager
def loaded(make, variant, tasks):
    def run():
        for task in tasks:
            sample = process(*task.call(task.steps))
            yield task, variant, sample.tokens / sample.seconds

    with Process(make) as process:
        process(*tasks[0].warm_up)
        yield run


def loaded_each_time(make, variant, tasks):
    with loaded(make, variant, tasks) as run:
        yield from run()


def peer(arguments, tasks):
    """llama-bench runs each of -p and -gp with each batch size of -b."""
    prompt = next((task.tokens for task in tasks if task.method != "generate"), 0)
    sizes = [task.size for task in tasks if task.method == "steps"] or [max(prompt, 512)]
    command = [arguments.peer, "-m", arguments.model, "-t", arguments.threads, "-r", 1, "-n", 0]
    command += ["-o", "json", "-p", prompt, "-b", ",".join(map(str, sizes))]
    for task in tasks:
        command += ["-gp", f"{task.depth},{task.steps}"] * (task.method == "generate")
    command = [*map(str, command), *shlex.split(arguments.peer_flags)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{shlex.join(command)} failed: {done.stderr[-500:]}")
    tests = json.loads(done.stdout[done.stdout.index("[\n") :])  # it may print other things first
    for task in tasks:
        wanted = {
            "generate": {"n_gen": task.steps},
            "prompt": {"n_gen": 0},
            "steps": {"n_batch": task.size},
        }[task.method]
        [test] = [test for test in tests if wanted.items() <= test.items()]
        yield task, arguments.peer_flags, test["avg_ts"]


def limit(measure, header, tasks):
    second = measure()
    print(f"  a second has room for {second}", file=sys.stderr)
    for task in tasks:
        outputs = 1 if task.method == "prompt" else task.size
        step = limits.demand(header, task.size, outputs, task.depth + task.tokens / 2)
        seconds, cause = limits.least_seconds(step, second)
        yield task, cause, task.size / seconds


def engines(arguments, tasks):
    """Ours and stock's: (contender, variant, what makes it)."""
    context = max(task.depth + task.tokens for task in tasks) + 8
    options = LoadOptions(context=context, threads=arguments.threads, kernels="exact", gpu_layers=0)
    deep = tasks[0].depth > SHORT_PROMPT
    bare = partial(CopyingRunner if deep else DecodeRunner, arguments.model, options)
    if arguments.bare or tasks[0].method == "steps":
        yield (
            "tenuto",
            "bare",
            partial(bare, Placement(kernels.instruction_set(), widens=True), True),
        )
    else:
        yield "tenuto", "API", partial(ApiRunner, arguments.model, options)
    for flash in arguments.stock:
        yield "stock", f"flash {flash}", partial(bare, Placement(), flash == "on")


def turns(arguments, tasks, measure):
    """Yields (round, contender, what runs it). Tenuto's turn is between its rivals'."""
    deep = tasks[0].depth > SHORT_PROMPT
    peer_rounds = arguments.peer_depth_rounds if deep else arguments.rounds
    with ExitStack() as stack:
        ours = [("limit", partial(limit, measure, read_header(arguments.model), tasks))]
        for name, variant, make in engines(arguments, tasks):
            if arguments.one_at_a_time:
                ours.append((name, partial(loaded_each_time, make, variant, tasks)))
            else:
                ours.append((name, stack.enter_context(loaded(make, variant, tasks))))
        for number in range(arguments.rounds):
            has_peer = bool(arguments.peer) and number < peer_rounds
            order = [("peer", partial(peer, arguments, tasks))] * has_peer + ours
            # At depth the peer is timed only at the end of a long turn, so it stays first.
            for name, run in order[:: -1 if number % 2 and not (deep and has_peer) else 1]:
                yield number, name, run


def main(arguments):
    setup = {
        "run": datetime.now(UTC).isoformat(),
        "model": arguments.name or arguments.model.stem,
        "processor": processor_name(),
        "threads": arguments.threads,
        "kernels": kernels.instruction_set(),
    }
    print(", ".join(f"{name} {value}" for name, value in setup.items()), flush=True)
    known = all_tasks(arguments.tokens, arguments.prompt, arguments.depth)
    groups = [[known[row] for row in group if row in arguments.rows] for group in GROUPS]
    with limits.gauge(arguments.threads) as measure:
        for tasks in filter(None, groups):
            records = []
            for number, name, run in turns(arguments, tasks, measure):
                for task, variant, speed in run():
                    who = {"row": task.name, "round": number, "contender": name, "variant": variant}
                    records.append(setup | who | {"tokens_per_second": speed})
                    if arguments.out:
                        results.append(arguments.out, records[-1])
                    print(f"  {task.name}, {name} [{variant}]: {speed:.4g}", file=sys.stderr)
            print(*results.lines(records), sep="\n", flush=True)


def parse():
    rows = [row for group in GROUPS for row in group]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="a GGUF file")
    add("--rows", nargs="+", choices=rows, default=rows)
    add("--rounds", type=int, default=3)
    add("--tokens", type=int, default=32, help="timed in each row but the prompt; a multiple of 8")
    add("--prompt", type=int, default=512)
    add("--depth", type=int, default=4096)
    add("--threads", type=int, default=default_threads())
    flash = ["on", "off"]
    add("--stock", nargs="*", choices=flash, default=flash, help="flash attention; none: no stock")
    add("--peer", type=Path, help="ik_llama.cpp's llama-bench")
    add("--peer-flags", default="-rtr 1 -fa 1")
    add("--peer-depth-rounds", type=int, default=1, help="it reads the whole depth in each")
    add("--bare", action="store_true", help="time Tenuto just as stock, copied cache included")
    add("--one-at-a-time", action="store_true", help="load a contender anew for each of its turns")
    add("--out", type=Path, help="a JSON-lines file to append each speed to")
    add("--name", help="of the model in the results; default: the file's")
    arguments = parser.parse_args()
    if arguments.tokens < 8 or arguments.tokens % 8:
        parser.error("--tokens must be a multiple of 8")
    if min(arguments.rounds, arguments.prompt) < 1 or arguments.depth <= SHORT_PROMPT:
        parser.error(f"--rounds and --prompt must be positive, and --depth above {SHORT_PROMPT}")
    if arguments.peer and not arguments.peer.is_file():
        parser.error(f"there is no {arguments.peer}")
    return arguments


if __name__ == "__main__":
    try:
        main(parse())
    except TenutoError as error:
        raise SystemExit(str(error)) from None
