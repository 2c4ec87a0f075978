"""`ReplyFormat`, with which an API words an answer, and the parts that all APIs word alike."""

from abc import ABC, abstractmethod
from dataclasses import asdict
from typing import Any, ClassVar, TypeAlias

from tenuto.core.errors import TenutoError
from tenuto.core.events import Event, Logprob, PromptProgress, Text
from tenuto.server.errors import dumps, for_clients
from tenuto.server.requests.transcript import RequestSpec, Transcript

Object: TypeAlias = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in, since JSON has no infinity

NO_TEXT = Text("", ())


def sends(*media_types: str) -> dict[int | str, Object]:
    """For a route's `responses`: the forms that a success has, beside its response class's."""
    return {200: {"content": {media_type: {} for media_type in media_types}}}


LINES = sends("application/x-ndjson")
EVENTS = sends("text/event-stream")
EITHER = sends("application/x-ndjson", "text/event-stream")


class ReplyFormat(ABC):
    """One reply. A stream is an opening, any number of chunks, and an ending or a failure.

    An ending, or a whole reply, is asked for once the transcript has every choice's result.
    If the request asked for a preview, each chunk carries what `previews` then has for its choice.
    """

    name: ClassVar[str]  # stored with paused requests, so it never changes
    media_type: ClassVar[str]
    by_name: ClassVar[dict[str, type["ReplyFormat"]]] = {}  # every subclass that has a `name`

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            ReplyFormat.by_name[cls.name] = cls

    def __init__(self, spec: RequestSpec, transcript: Transcript) -> None:
        self.spec, self.transcript = spec, transcript
        self.previews = [""] * spec.choices
        self._told = self.previews.copy()  # what the client is showing

    def opening(self) -> str:
        return ""

    def event(self, choice: int, event: Event) -> str:
        """A `Text`, a `PromptProgress` or a `Notice`. Most APIs keep notices for the ending."""
        match event:
            case Text() if event.text or event.thinking or event.tool_calls or event.logprobs:
                return self.chunk(choice, event)
            case PromptProgress():
                return self.chunk(choice, prompt_progress=asdict(event))
        return ""

    def heartbeat(self) -> str:
        return self.chunk(0)

    def new_previews(self) -> str:
        """A chunk without text for each preview that no other chunk has carried."""
        stale = [n for n, told in enumerate(self._told) if told != self.previews[n]]
        return "".join(map(self.chunk, stale))

    @abstractmethod
    def chunk(self, choice: int, chunk: Text = NO_TEXT, **fields: object) -> str:
        """One chunk, with the preview. One without text may carry `fields` instead."""

    @abstractmethod
    def ending(self) -> str: ...

    @abstractmethod
    def failure(self, error: TenutoError) -> str: ...

    @abstractmethod
    def whole(self) -> Object:
        """The reply that is not streamed."""

    def _extensions(self, choice: int = 0) -> Object:
        """Tenuto's own fields in a last chunk."""
        result = self.transcript.results[choice]
        return {"timings": asdict(result.timings), "exact": result.exact} | present(
            truncated_messages=result.truncated_messages,
            tokens_by_model=dict(result.tokens_by_model),
            notices=list(map(for_clients, self.transcript.notices)),
        )

    def _tell_preview(self, choice: int = 0) -> Object:
        """The `preview` field for a chunk that is about to be sent, if the client wants one."""
        self._told[choice] = self.previews[choice]
        return {"preview": self._told[choice]} if "preview" in self.spec.details else {}


def present(**fields: object) -> Object:
    """The fields that are not empty or zero."""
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


def sse(value: Object) -> str:
    """One server-sent event."""
    return f"data: {dumps(value)}\n\n"
