"""How a preview keeps up with a slow stream: python benchmarks/preview.py SMALL ANSWERS.jsonl

ANSWERS.jsonl holds a main model's answers, as `set`, `prompt` and `pieces`. If it does not exist,
--main MODEL and --prompts FILE (lines with `set` and `prompt`) record it. A server on loopback
replays each as Ollama would, and it is read as `tenuto run --host` does, in real time.

--cautions 3,5,8 compares settings on a virtual clock instead, with the small model's real guesses.
"""

import argparse
import json
import threading
import time
from collections import Counter, defaultdict
from functools import cache, partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from os.path import commonprefix
from pathlib import Path

from tasks import records

import tenuto
from tenuto import Preview, Text
from tenuto.api.preview.guess import Guess
from tenuto.api.preview.guesser import continuing, tokens_of
from tenuto.cli.source import Source
from tenuto.core.messages import parse_messages
from tenuto.core.options import LoadOptions

FIRST_SECONDS = 2.0
PIECE_SECONDS = 0.2
# What the small model is charged on the virtual clock.
PROMPT_SECONDS = 0.4
REQUEST_SECONDS = 0.02
TOKEN_SECONDS = 0.015


def record(main, prompts, path, max_tokens):
    with tenuto.load(main, prompt_cache="off") as model:
        replies = [model.chat(p["prompt"], temperature=0, max_tokens=max_tokens) for p in prompts]
        answers = [p | {"pieces": list(reply)} for p, reply in zip(prompts, replies, strict=True)]
    path.write_text("".join(json.dumps(answer) + "\n" for answer in answers))


def due(index):
    return FIRST_SECONDS + index * PIECE_SECONDS


class Throttled(BaseHTTPRequestHandler):
    """Like Ollama, it sends not even its headers before the first token."""

    def do_GET(self):
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(b"Ollama is running")

    def do_POST(self):
        started = time.monotonic()
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        pieces = self.server.answers[request["messages"][-1]["content"]]
        for index, piece in enumerate(pieces):
            time.sleep(max(0, started + due(index) - time.monotonic()))
            if not index:
                self.send_response_only(200)
                self.end_headers()
            chunk = {"message": {"content": piece}, "done": index == len(pieces) - 1}
            self.wfile.write(json.dumps(chunk).encode() + b"\n")


def in_real_time(main, small, answer):
    """Events with their times."""
    started, prompt = time.monotonic(), answer["prompt"]
    for event in tenuto.preview(partial(main.chat, prompt), small, prompt):
        if isinstance(event, tenuto.Failed):
            raise event.error
        if isinstance(event, Text | Preview):
            yield time.monotonic() - started, event


def on_virtual_clock(burst, caution, answer):
    guess, now, writing = Guess(caution), PROMPT_SECONDS, []
    for index, piece in enumerate(answer["pieces"]):
        while now + TOKEN_SECONDS < due(index):
            if writing:
                now += TOKEN_SECONDS
                writing = writing[1:] if guess.add(*writing[0]) else []
                yield now, Preview(guess.show())
            elif (prefill := guess.begin()) is None:
                now = due(index)
            else:
                now, writing = now + REQUEST_SECONDS, burst(answer["prompt"], prefill)
        now = max(now, due(index))
        guess.commit(piece)
        yield now, Text(piece, ())
        yield now, Preview(guess.show())


def words_after(committed, preview):
    """The rest of a word that has begun does not count."""
    return len((committed + preview).split()) - len(committed.split())


def score(answer, timed):
    """Follows the screen, from the request to the last token."""
    whole, tally = "".join(answer["pieces"]), Counter(answers=1)
    committed, shown, before, first, index = "", "", 0.0, None, 0
    for now, event in timed:
        right = commonprefix([shown, whole[len(committed) :]])  # noqa: RUF071
        right = right if right == shown else right[: right.rfind(" ") + 1]
        tally["ahead"] += (now - before) * words_after(committed, shown)
        tally["right"] += (now - before) * words_after(committed, right)
        kept = len(commonprefix([shown, event.text]))  # noqa: RUF071
        if isinstance(event, Text):
            tally["taken back"] += len(shown) - kept if kept < len(event.text) else 0
            tally["confirmed"] += kept
            tally["late"] += now - due(index)
            committed, shown = committed + event.text, Preview(shown).after(event.text).text
            index += 1
        else:
            tally["taken back"] += len(shown) - kept
            shown = event.text
        before, first = now, first or (now if (committed + shown).strip() else None)
    assert committed == whole, "the preview changed the answer"
    tally.update(
        {"taken back": len(shown), "at the end": len(shown), "final": len(whole), "pieces": index}
    )
    tally.update(seconds=before, first=first)
    return tally


def report(title, answers, play):
    totals, firsts = defaultdict(Counter), defaultdict(list)
    for answer in answers:
        tally = score(answer, play(answer))
        for name in (answer["set"], "all"):
            totals[name].update(tally)
            firsts[name].append(tally["first"])
    print(title)
    for name, total in sorted(totals.items(), key=lambda item: item[0] == "all"):
        back, seconds = total["taken back"], total["seconds"]
        earlier = back - total["at the end"]
        print(
            f"  {name:10} {total['answers']:3} answers; "
            f"first text after {total['first'] / total['answers']:.2f} s "
            f"(at most {max(firsts[name]):.2f}); "
            f"{total['ahead'] / seconds:.1f} words ahead, {total['right'] / seconds:.1f} right; "
            f"taken back {back / (back + total['final']):.0%} of all characters "
            f"({earlier / (earlier + total['final']):.0%} before the end), "
            f"{back / max(1, back + total['confirmed']):.0%} of those previewed; "
            f"tokens {1000 * total['late'] / total['pieces']:.0f} ms late",
            flush=True,
        )


def measure(small, answers):
    with ThreadingHTTPServer(("127.0.0.1", 0), Throttled) as server:
        server.answers = {answer["prompt"]: answer["pieces"] for answer in answers}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        with Source("main", None, LoadOptions(), url).open() as main:
            cpu, wall = time.process_time(), time.monotonic()
            report("In real time", answers, partial(in_real_time, main, small))
            print(f"  {(time.process_time() - cpu) / (time.monotonic() - wall):.2f} cores busy")
        server.shutdown()


def simulate(small, answers, cautions):
    @cache
    def burst(prompt, prefill):
        return list(tokens_of(continuing(small, parse_messages(prompt), None, prefill)))

    for caution in cautions:
        report(f"Caution {caution}", answers, partial(on_virtual_clock, burst, caution))


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("small")
    parser.add_argument("answers", type=Path)
    parser.add_argument("--main")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--max-tokens", type=int, default=100)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--cautions", type=lambda text: list(map(float, text.split(","))))
    arguments = parser.parse_args()

    if not arguments.answers.exists():
        if not (arguments.main and arguments.prompts):
            parser.error(f"To record {arguments.answers}, give --main and --prompts.")
        record(arguments.main, records(arguments.prompts), arguments.answers, arguments.max_tokens)
    answers = [
        answer | {"pieces": answer["pieces"][: arguments.max_tokens]}
        for answer in records(arguments.answers)
    ]
    with tenuto.load(arguments.small, threads=arguments.threads, prompt_cache="off") as small:
        if arguments.cautions:
            simulate(small, answers, arguments.cautions)
        else:
            measure(small, answers)


if __name__ == "__main__":
    main()
