"""Times any server that has OpenAI's chat route, from where its clients stand."""

import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any, TypeAlias

import httpx

from tenuto.errors import EngineError


@dataclass(frozen=True, slots=True)
class Answer:
    asked: float
    first: float  # when its first token came
    ended: float
    tokens: int


@dataclass(frozen=True, slots=True)
class Load:
    tokens_per_second: float  # all that was written, over all the time, prompts included
    writing_per_second: float  # of one answer, after its first token
    first_token_seconds: float


Ask: TypeAlias = Callable[[str], Answer]


def measure(ask: Ask, prompts: Sequence[str], clients: int) -> Load:
    """Each client asks the next prompt as soon as it has its answer."""
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(ask, prompts))
    seconds = max(answer.ended for answer in answers) - min(answer.asked for answer in answers)
    writing_seconds = sum(answer.ended - answer.first for answer in answers)
    tokens = sum(answer.tokens for answer in answers)
    return Load(
        tokens / seconds,
        (tokens - len(answers)) / writing_seconds,
        median(answer.first - answer.asked for answer in answers),
    )


def over_http(client: httpx.Client, model: str, max_tokens: int) -> Ask:
    """Greedy, so that all servers write much the same. Tokens are counted by the server."""

    def ask(prompt: str) -> Answer:
        body = {"model": model, "messages": [{"role": "user", "content": prompt}]}
        limits = {"max_tokens": max_tokens, "temperature": 0}
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        asked, times, tokens = perf_counter(), [], 0
        for chunk in _chunks(client, body | limits | streaming):
            if any(map(_says_something, chunk.get("choices") or ())):
                times.append(perf_counter())
            tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
        if not times:
            raise EngineError(f"{client.base_url} wrote nothing. Check that {model} is for chat.")
        return Answer(asked, times[0], perf_counter(), tokens or len(times))

    return ask


def _says_something(choice: dict[str, Any]) -> bool:
    return any(map(choice.get("delta", {}).get, ("content", "reasoning", "reasoning_content")))


def _chunks(client: httpx.Client, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    try:
        with client.stream("POST", "/v1/chat/completions", json=body) as reply:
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
