"""What every dialect can say, and the parts that they say alike."""

from abc import ABC, abstractmethod
from dataclasses import asdict
from typing import Any, ClassVar, TypeAlias

from tenuto.core.errors import TenutoError
from tenuto.core.events import Logprob, Notice, PromptProgress, Result, Text
from tenuto.server.errors import dumps, for_clients
from tenuto.server.requests.spec import Outcome, RequestSpec

Object: TypeAlias = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in, since JSON has no infinity

NO_TEXT = Text("", ())


class ReplyFormat(ABC):
    """One reply. A stream is an opening, any number of chunks, and an ending or a failure.

    If the request asked for a preview, each chunk carries what `previews` then has for its choice.
    """

    name: ClassVar[str]  # stored with paused requests, so it never changes
    media_type: ClassVar[str]

    def __init__(self, spec: RequestSpec) -> None:
        self.spec = spec
        self.previews = [""] * spec.choices
        self._told = self.previews.copy()  # what the client is showing

    def opening(self) -> str:
        return ""

    def notice(self, notice: Notice) -> str:
        return ""

    def new_previews(self) -> str:
        """A chunk without text for each preview that no other chunk has carried."""
        stale = [n for n, told in enumerate(self._told) if told != self.previews[n]]
        return "".join(map(self._preview_chunk, stale))

    @abstractmethod
    def text(self, choice: int, chunk: Text) -> str: ...

    @abstractmethod
    def progress(self, choice: int, progress: PromptProgress) -> str: ...

    @abstractmethod
    def heartbeat(self) -> str: ...

    @abstractmethod
    def ending(self, outcome: Outcome) -> str: ...

    @abstractmethod
    def failure(self, error: TenutoError) -> str: ...

    @abstractmethod
    def whole(self, outcome: Outcome) -> Object:
        """The reply that is not streamed."""

    @abstractmethod
    def _preview_chunk(self, choice: int) -> str: ...

    def _tell_preview(self, choice: int = 0) -> Object:
        """The field for a chunk that is about to be sent."""
        self._told[choice] = self.previews[choice]
        return {"preview": self._told[choice]} if "preview" in self.spec.details else {}


def says_something(chunk: Text) -> bool:
    return bool(chunk.text or chunk.thinking or chunk.tool_calls or chunk.logprobs)


def as_chunk(result: Result) -> Text:
    return Text(result.text, result.tokens, result.logprobs, result.thinking, result.tool_calls)


def extensions(outcome: Outcome, choice: int = 0) -> Object:
    """Tenuto's own fields in a last chunk."""
    result = outcome.results[choice]
    return {"timings": asdict(result.timings), "exact": result.exact} | present(
        truncated_messages=result.truncated_messages,
        tokens_by_model=dict(result.tokens_by_model),
        notices=list(map(for_clients, outcome.notices)),
    )


def present(**fields: object) -> Object:
    """Those that are not empty or zero."""
    return {name: value for name, value in fields.items() if value}


def logprob(entry: Logprob) -> Object:
    return {"token": entry.text, "logprob": finite(entry.logprob), "bytes": list(entry.piece)}


def logprobs(entries: tuple[Logprob, ...]) -> list[Object]:
    return [
        logprob(entry)
        | {"top_logprobs": list(map(logprob, entry.top))}
        | present(model=entry.model)
        for entry in entries
    ]


def finite(value: float) -> float:
    return max(_LEAST_LOGPROB, value)


def json_line(value: Object) -> str:
    return dumps(value) + "\n"
