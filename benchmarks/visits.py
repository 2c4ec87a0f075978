"""What the clients of soak.py do. Each kind of visit returns what it was told, to be checked later.

The server has the models `large` and `small`, and maybe `embedder`. Its memory holds the two as a
team, so a request for `small` itself evicts that team, and the next for the team evicts `small`.
"""

import asyncio
import json
import secrets
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

OLLAMA, OPENAI = "/api/chat", "/v1/chat/completions"

_SUBJECTS = ("a river", "a clock", "a café", "a bridge", "a library", "a storm", "a market")
_PREAMBLE = "You answer visitors of a small museum, in short and plain sentences. " * 3


class UnexpectedReplyError(Exception):
    pass


@dataclass(frozen=True)
class Question:
    """All that may decide an answer. Its number gives the prompt, the sampling and the length."""

    number: int
    model: str = "large"
    schema: bool = False
    cascade: bool = False

    @property
    def prompt(self):
        subject = _SUBJECTS[self.number % len(_SUBJECTS)]
        return f"{_PREAMBLE * (self.number % 3 == 0)}Visitor {self.number} asks about {subject}."

    def body(self, route):
        body = {"model": self.model, "messages": [{"role": "user", "content": self.prompt}]}
        body |= {"temperature": 0.8 * (self.number % 2), "top_k": 40, "top_p": 0.9}
        body |= {"seed": self.number, "ignore_eos": not self.schema}
        body["num_predict" if route == OLLAMA else "max_tokens"] = 16 + self.number % 4 * 8
        if self.cascade:
            body["cascade"] = {"small": "small"}
        if self.schema:
            key = f"visitor_{self.number}"
            schema = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
            wrapped = {"type": "json_schema", "json_schema": {"schema": schema}}
            body |= {"format": schema} if route == OLLAMA else {"response_format": wrapped}
        return body


@dataclass(frozen=True)
class Told:
    question: Question
    text: str
    whole: bool = True
    late: bool = False  # the answer had got further than the visit meant it to

    def agrees_with(self, solo):
        """An answer that was cut off may end in the middle of a character."""
        return self.text == solo if self.whole else solo.startswith(self.text.rstrip("\ufffd"))


class Visit:
    """One client's dealings with one generation."""

    def __init__(self, http, question, route=OLLAMA, alias="alias"):
        """`alias` is a model's name that no other client uses."""
        self.http, self.question, self.route, self.alias = http, question, route, alias
        self.id = secrets.token_hex(16)
        self.text = ""

    async def call(self, method, path, **body):
        reply = await _accepted(await self.http.request(method, path, json=body or None))
        return reply.json() if reply.content else None

    async def steer(self, method, action="", **body):
        """Returns the generation's state."""
        return (await self.call(method, f"/api/generations/{self.id}{action}", **body))["state"]

    async def ask(self, **fields):
        self.text = _text(await self.call("POST", self.route, **self._body(fields), stream=False))

    def stream(self, **fields):
        return self._chunks("POST", self.route, self._body(fields) | {"stream": True})

    def attach(self):
        return self._chunks("GET", f"/api/generations/{self.id}/stream?offset={len(self.text)}")

    def told(self, **how):
        return Told(self.question, self.text, **how)

    def _body(self, fields):
        return self.question.body(self.route) | {"generation_id": self.id} | fields

    @asynccontextmanager
    async def _chunks(self, method, path, body=None):
        async def read(reply):
            async for line in reply.aiter_lines():
                if (data := line.removeprefix("data: ")).startswith("{"):
                    self.text += _text(chunk := json.loads(data))
                    yield chunk

        async with self.http.stream(method, path, json=body) as reply:
            yield read(await _accepted(reply))


async def solo(http, question):
    """With no guesses, and nothing from a cache. The caller sees to it that nothing else runs."""
    visit = Visit(http, question)
    if question.model == "embedder":
        return (await embedding(visit)).text
    await visit.ask(draft="off", cache_salt=visit.id)
    return visit.text


async def whole(visit, **fields):
    await visit.ask(**fields)
    return visit.told()


async def streamed(visit, **fields):
    async with visit.stream(**fields) as chunks:
        await _to_the_end(chunks)
    return visit.told()


async def phrases(visit):
    async with visit.stream(pause_after_chunk=True) as chunks:
        async for chunk in chunks:
            if _text(chunk):
                await visit.steer("POST", "/resume")
    return visit.told()


async def paused(visit, release):
    async with visit.stream() as chunks:
        await to_the_first_text(chunks)
        state = await visit.steer("POST", "/pause", release=release)
    await asyncio.sleep(visit.question.number % 4 / 4)
    async with visit.attach() as chunks:
        await visit.steer("POST", "/resume")
        await _to_the_end(chunks)
    return visit.told(late=state != "paused")


async def cancelled(visit):
    async with visit.stream() as chunks:
        await to_the_first_text(chunks)
        state = await visit.steer("DELETE")
        await _to_the_end(chunks)
    return visit.told(whole=state == "done", late=state != "cancelled")


async def left_in_queue(visit):
    asking = asyncio.create_task(visit.ask(priority=1))
    while (reply := await visit.http.get(f"/api/generations/{visit.id}")).is_error:
        if asking.done():
            asking.result()
    asking.cancel()
    await asyncio.wait([asking])
    return await _left(visit, in_time=reply.json()["state"] == "queued")


async def left_in_prompt(visit):
    async with visit.stream(return_progress=True, cache_salt=visit.id) as chunks:
        async for chunk in chunks:
            if "prompt_progress" in chunk:
                break
    return await _left(visit)


async def left_in_answer(visit):
    async with visit.stream() as chunks:
        await to_the_first_text(chunks)
    return await _left(visit)


async def name_lost(visit, *, replaced):
    """The answer under way is still that of the model which had the name."""
    await visit.call("POST", "/api/copy", source="large", destination=visit.alias)
    async with visit.stream(model=visit.alias) as chunks:
        await to_the_first_text(chunks)
        if replaced:
            await visit.call("POST", "/api/copy", source="small", destination=visit.alias)
        else:
            await visit.call("DELETE", "/api/delete", model=visit.alias)
        await _to_the_end(chunks)
    return visit.told()


async def embedding(visit):
    reply = await visit.call("POST", "/api/embed", model="embedder", input=visit.question.prompt)
    visit.text = repr(reply["embeddings"])
    return visit.told()


def _asking(kind, **changes):
    def changed(visit):
        visit.question = replace(visit.question, **changes)
        return kind(visit)

    return changed


# Each with its weight.
STEADY = {
    "chat, whole": (12, whole),
    "chat, streamed": (16, streamed),
    "schema": (6, _asking(streamed, schema=True)),
    "team, draft": (6, partial(streamed, draft="small")),
    "team, cascade": (6, _asking(streamed, cascade=True)),
    "team, paused on disk": (3, _asking(partial(paused, release="memory"), cascade=True)),
    "pause after each chunk": (6, phrases),
    "pause, compute": (6, partial(paused, release="compute")),
    "pause, memory": (6, partial(paused, release="memory")),
    "cancel": (5, cancelled),
    "disconnect in the queue": (5, left_in_queue),
    "disconnect in the prompt": (5, left_in_prompt),
    "disconnect in the answer": (5, left_in_answer),
}
SWAPS = {
    "swap, by eviction": (2, _asking(streamed, model="small")),
    "swap, keep_alive 0": (1, _asking(partial(whole, keep_alive=0), model="small")),
    "swap, name copied over": (2, partial(name_lost, replaced=True)),
    "swap, name deleted": (2, partial(name_lost, replaced=False)),
}
EMBEDDINGS = {"embedding": (2, _asking(embedding, model="embedder"))}


async def _left(visit, in_time=True):
    while (state := await visit.steer("GET")) in ("queued", "running"):
        await asyncio.sleep(0.05)
    if state not in ("cancelled", "done"):
        raise UnexpectedReplyError(f"it is {state} after its client has left")
    return visit.told(whole=False, late=not in_time or state == "done")


async def to_the_first_text(chunks):
    async for chunk in chunks:
        if _text(chunk):
            return


async def _to_the_end(chunks):
    async for _ in chunks:
        pass


async def _accepted(reply):
    if reply.status_code != 200:
        raise UnexpectedReplyError(f"{reply.status_code} {await reply.aread()!r:.300}")
    return reply


def _text(chunk):
    if "error" in chunk:
        raise UnexpectedReplyError(f"in a stream: {chunk['error']}")
    part = chunk["choices"][0] if "choices" in chunk else chunk
    return (part.get("message") or part["delta"])["content"]
