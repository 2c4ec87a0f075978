"""What Tenuto tells its callers, as typed, immutable values.

A generation emits any number of `Notice`, `PromptProgress`, `Text` and `Preview` events, and then
exactly one `Done` or `Failed`. Getting and loading a model report `Progress` and `Notice`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from tenuto.core.errors import TenutoError

FinishReason: TypeAlias = Literal["stop", "length", "cancelled"]
GenerationState: TypeAlias = Literal["queued", "running", "paused", "done", "cancelled", "failed"]


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a download, conversion or load has come. A task ends with `done == total`."""

    task: str
    done_bytes: int
    total_bytes: int | None


@dataclass(frozen=True, slots=True)
class Notice:
    """Something that was decided for the user, and that they should know."""

    text: str


@dataclass(frozen=True, slots=True)
class PromptProgress:
    """Of `total` prompt tokens, `processed` are read. That includes `cache`, which cost nothing."""

    total: int
    cache: int
    processed: int
    time_ms: float


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability under the model's own distribution, before any sampling setting."""

    token: int
    piece: bytes
    logprob: float
    top: tuple["Logprob", ...] = ()
    model: str = ""  # of a team: the one that wrote it, and whose distribution this is

    @property
    def text(self) -> str:
        return self.piece.decode(errors="replace")


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A whole call of one of the tools that the model was offered."""

    id: str
    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Text:
    """Newly committed tokens, and what they add to the answer, the thinking and the calls.

    That lags while it may be half a character, a stop string or the start of a call.
    """

    text: str
    tokens: tuple[int, ...]
    logprobs: tuple[Logprob, ...] = ()
    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    model: str = ""  # of a team: the one that wrote the tokens


@dataclass(frozen=True, slots=True)
class Preview:
    """A guess at the text that follows what is committed. Each replaces the last."""

    text: str

    def after(self, committed: str) -> "Preview":
        """What is left of it when a `Text` has come: its rest if it was right, else nothing."""
        return Preview(self.text[len(committed) :] if self.text.startswith(committed) else "")


@dataclass(frozen=True, slots=True)
class Timings:
    """In llama-server's terms: the prompt is `cache_n` cached plus `prompt_n` computed tokens.

    Of `draft_n` tokens that were guessed or written provisionally, `draft_n_accepted` stood.
    """

    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_second: float
    draft_n: int = 0
    draft_n_accepted: int = 0


@dataclass(frozen=True, slots=True)
class Result:
    """A finished answer. `exact` says that the same request and seed always give the same text."""

    text: str
    tokens: tuple[int, ...]
    finish_reason: FinishReason
    exact: bool
    seed: int
    timings: Timings
    logprobs: tuple[Logprob, ...] = ()
    truncated_messages: int = 0
    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tokens_by_model: Mapping[str, int] = field(default_factory=dict, hash=False)  # of a team
    mixed_ids: bool = False  # some `tokens` may be ids of another tokenizer than the main model's
    stop: str = ""  # the stop string that ended it, if any


@dataclass(frozen=True, slots=True)
class Done:
    result: Result


@dataclass(frozen=True, slots=True)
class Failed:
    error: TenutoError


@dataclass(frozen=True, slots=True)
class Stats:
    """What a model is doing. A KV cell holds one token, for all the conversations that share it."""

    running: int
    queued: int
    paused: int
    cells_used: int
    cells: int
    tokens_computed: int  # since it was loaded


Event: TypeAlias = Notice | PromptProgress | Text | Preview | Done | Failed
Report: TypeAlias = Callable[[Progress | Notice], None]


def ignore(_: object) -> None:
    """The `Report` of a caller who does not want to know."""
