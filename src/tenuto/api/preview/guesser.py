"""Runs the small model in a thread of its own, a few tokens at a time. Between those it is idle."""

import math
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from tenuto.api.preview.guess import Guess
from tenuto.core.errors import TenutoError
from tenuto.core.events import Done, Failed, Text
from tenuto.core.messages import Message

if TYPE_CHECKING:
    from tenuto.api.model import LoadedModel
    from tenuto.api.reply import Reply

BURST_TOKENS = 8


class Guesser:
    """None of its methods waits for the model."""

    def __init__(
        self, small: "LoadedModel", messages: tuple[Message, ...], system: str | None, guess: Guess
    ) -> None:
        self.failure: TenutoError | None = None
        self._small, self._messages, self._system, self._guess = small, messages, system, guess
        self._changed = threading.Condition()
        self._resting = self._stopped = False
        self._reply: Reply | None = None

    def start(self) -> None:
        threading.Thread(target=self._work, name="tenuto-preview", daemon=True).start()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()
            if self._reply:
                self._reply.cancel()

    def update(self, committed: str, *, rest: bool) -> str:
        """Takes newly committed text, and returns the preview. `rest` idles the small model."""
        with self._changed:
            if committed or rest != self._resting:
                self._guess.commit(committed)
                self._resting = rest
                self._changed.notify()
            return self._guess.show()

    def _work(self) -> None:
        try:
            while (prefill := self._next_prefill()) is not None:
                with continuing(self._small, self._messages, self._system, prefill) as reply:
                    self._follow(reply)
        except TenutoError as error:
            self.failure = error

    def _next_prefill(self) -> str | None:
        with self._changed:
            self._reply = None
            while not self._stopped:
                if not self._resting and (prefill := self._guess.begin()) is not None:
                    return prefill
                self._changed.wait()
        return None

    def _follow(self, reply: "Reply") -> None:
        with self._changed:
            if self._stopped:
                return
            self._reply = reply
        for text, probability in tokens_of(reply):
            with self._changed:
                if not self._guess.add(text, probability):
                    return


def continuing(
    small: "LoadedModel", messages: tuple[Message, ...], system: str | None, prefill: str
) -> "Reply":
    """The likeliest next tokens of an answer that starts with `prefill`."""
    *earlier, last = messages
    if last.can_be_continued:
        messages = (*earlier, replace(last, content=last.content + prefill))
    elif prefill:
        messages = (*messages, Message("assistant", prefill))
    return small.chat(
        messages, system=system, think=False, max_tokens=BURST_TOKENS, logprobs=True,
        temperature=0, repeat_penalty=1, presence_penalty=0, frequency_penalty=0, priority=1,
    )  # fmt: skip


def tokens_of(reply: "Reply") -> Iterator[tuple[str, float]]:
    """Text and its probability, or no text for the answer's end. A character is never split."""
    logprob = 0.0
    for event in reply.events():
        if isinstance(event, Failed):
            raise event.error
        if isinstance(event, Done) and event.result.finish_reason == "stop":
            yield "", 1.0
        if isinstance(event, Text):
            logprob += sum(entry.logprob for entry in event.logprobs)
            if event.text and "\ufffd" not in event.text:  # what a cut-off character becomes
                yield event.text, math.exp(logprob)
                logprob = 0.0
