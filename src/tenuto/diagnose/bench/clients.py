"""Times Tenuto, or any server that has OpenAI's chat route, as its clients see it."""

import json
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from operator import attrgetter
from statistics import median
from time import perf_counter
from typing import Any, TypeAlias

import httpx

from tenuto.api.load import load
from tenuto.api.model import LoadedModel
from tenuto.api.remote.connection import authorization, how_to_give_key
from tenuto.core.address import parse_address
from tenuto.core.errors import EngineError
from tenuto.core.options import LoadOptions
from tenuto.core.urls import public
from tenuto.diagnose.bench.suite import Comparison, summarize

_FIGURES = {
    "tokens_per_second": ("All clients, prompts included", "tokens/s"),
    "writing_per_second": ("Generation for one client", "tokens/s"),
    "first_token_seconds": ("First token", "s"),
}
_SUBJECTS = ("a river", "a clock", "a garden", "a bridge", "a library", "a storm", "a market")


@dataclass(frozen=True, slots=True)
class TimedAnswer:
    asked: float
    first: float  # when its first token came
    ended: float
    tokens: int


@dataclass(frozen=True, slots=True)
class Throughput:
    tokens_per_second: float  # all that was written, over all the time, prompts included
    writing_per_second: float  # of one answer, after its first token
    first_token_seconds: float


Ask: TypeAlias = Callable[[str], TimedAnswer]


@dataclass(frozen=True, slots=True)
class ClientBenchmark:
    """Times concurrent clients on Tenuto in this process, and on the server at `url`, if any."""

    model: str
    options: LoadOptions
    clients: int
    max_tokens: int
    url: str | None
    api_key: str | None = field(default=None, repr=False)

    @property
    def setup(self) -> dict[str, Any]:
        return {"model": public(self.model), "clients": self.clients, "tokens": self.max_tokens}

    def rows(self, rounds: int) -> Iterator[Comparison]:
        with ExitStack() as stack:
            model = stack.enter_context(load(self.model, draft="off", **self.options.for_timing()))
            sides = [in_library(model, self.max_tokens)]
            if self.url:
                client = stack.enter_context(client_for(self.url, self.api_key))
                sides.append(over_http(client, self.model, self.max_tokens))
            for ask in sides:
                ask("Say yes.")  # a server loads its model now
            runs: list[list[Throughput]] = [[] for _ in sides]
            for _ in range(rounds):
                prompts = [_new_prompt(number) for number in range(self.clients)]
                for ask, loads in zip(sides, runs, strict=True):
                    loads.append(measure(ask, prompts, self.clients))
        for figure, (name, unit) in _FIGURES.items():
            yield summarize(name, unit, runs, attrgetter(figure), max)


def measure(ask: Ask, prompts: Sequence[str], clients: int) -> Throughput:
    """Each client asks the next prompt as soon as it has its answer."""
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(ask, prompts))
    seconds = max(answer.ended for answer in answers) - min(answer.asked for answer in answers)
    writing_seconds = sum(answer.ended - answer.first for answer in answers)
    tokens = sum(answer.tokens for answer in answers)
    return Throughput(
        tokens / seconds,
        (tokens - len(answers)) / writing_seconds,
        median(answer.first - answer.asked for answer in answers),
    )


def in_library(model: LoadedModel, max_tokens: int) -> Ask:
    def ask(prompt: str) -> TimedAnswer:
        asked, reply = perf_counter(), model.chat(prompt, temperature=0, max_tokens=max_tokens)
        times = [perf_counter() for _ in reply] or [perf_counter()]
        return TimedAnswer(asked, times[0], perf_counter(), len(reply.result().tokens))

    return ask


def client_for(url: str, api_key: str | None = None) -> httpx.Client:
    address = parse_address(url)
    return httpx.Client(
        base_url=address.url.removesuffix("/v1"),
        headers=authorization(address, api_key),
        timeout=httpx.Timeout(None, connect=10),
        limits=httpx.Limits(),
        trust_env=not address.is_loopback,
    )


def over_http(client: httpx.Client, model: str, max_tokens: int) -> Ask:
    """Asks a server, greedily and without speculation, so that all do much the same work."""

    def ask(prompt: str) -> TimedAnswer:
        body = {"model": model, "messages": [{"role": "user", "content": prompt}]}
        limits = {"max_tokens": max_tokens, "temperature": 0, "draft": "off"}
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        asked, times, tokens = perf_counter(), [], 0
        for chunk in _chunks(client, body | limits | streaming):
            if any(map(_says_something, chunk.get("choices") or ())):
                times.append(perf_counter())
            tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
        if not times:
            raise EngineError(f"{client.base_url} wrote nothing. Check that {model} is for chat.")
        return TimedAnswer(asked, times[0], perf_counter(), tokens or len(times))

    return ask


def _new_prompt(number: int) -> str:
    """A prompt with a random start, so that no prefix cache has it."""
    subject = _SUBJECTS[number % len(_SUBJECTS)]
    return f"Task {secrets.randbelow(10**6):06}: write a long and detailed story about {subject}."


def _says_something(choice: dict[str, Any]) -> bool:
    return any(map(choice.get("delta", {}).get, ("content", "reasoning", "reasoning_content")))


def _chunks(client: httpx.Client, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    try:
        with client.stream("POST", "/v1/chat/completions", json=body) as reply:
            if reply.status_code == httpx.codes.UNAUTHORIZED:
                url = str(client.base_url)
                raise EngineError(f"{url} needs its API key. {how_to_give_key(url)}")
            if reply.is_error:
                reason = reply.read().decode(errors="replace")
                raise EngineError(f"{client.base_url} answered {reply.status_code}: {reason:.300}")
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line.removeprefix("data: "))
    except (httpx.HTTPError, ValueError) as error:
        raise EngineError(
            f"{client.base_url} failed: {error}. Check that it is running."
        ) from error
