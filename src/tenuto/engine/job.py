"""The engine's end of a generation: runs its decoder's rounds, and turns commits into events."""

from collections.abc import Callable
from enum import Enum, auto
from time import monotonic
from typing import Protocol

from tenuto.decoding.decoder import Decoder, Need
from tenuto.engine.generation import Generation
from tenuto.engine.meter import Meter
from tenuto.errors import TenutoError
from tenuto.events import Done, Failed, FinishReason, Result, Text
from tenuto.model import Logits, Span, State
from tenuto.sequence import Segment, Sequence
from tenuto.text.answer import AnswerParser


class Pause(Enum):
    """Why a job is left out of planning. It goes on when no reason is left."""

    USER = auto()
    PHRASE = auto()  # its reader is busy with a phrase
    READER = auto()  # its reader is far behind
    LOADING = auto()  # its state is on the way back from the shelf


class Shelf(Protocol):
    """Where one job's state goes when it leaves memory. No method blocks or raises."""

    def put(self, sequence: Sequence, state: State | None) -> None: ...

    def fetch(self, deliver: Callable[[State | None], None]) -> None:
        """Calls `deliver` later, from any thread."""

    def discard(self, *, unfinished: bool) -> None:
        """`unfinished`: the job failed or was abandoned; it neither ended nor was cancelled."""


class Job:
    """Once it is submitted, only the engine's thread changes it."""

    need: Need  # what its round is waiting for

    def __init__(
        self,
        sequence: Sequence,
        decoder: Decoder,
        generation: Generation,
        shelf: Shelf,
        state: State | None = None,
    ) -> None:
        self.sequence = sequence
        self.decoder = decoder
        self.generation = generation
        self.shelf = shelf
        self.state = state  # to be put into its next lease
        self.pauses: frozenset[Pause] = frozenset()
        self.paused_at = 0.0
        self.shelved = False  # its state is on the shelf
        self.lasting = False  # the user put it there, to outlive the engine
        self.running = False  # it holds cells, and is not merely waiting for some
        self.waited_steps = 0
        self.phrase_ends: Callable[[str], object] | None = None  # is fed the text as it comes
        self.at_phrase_end = False
        self._parser = AnswerParser(sequence)
        self._texts: list[Text] = []
        self._meter = Meter()
        self._reading = False
        for segment in sequence.segments:
            self._publish(segment)

    @property
    def finished(self) -> bool:
        return self.generation.finished

    def pause(self, reason: Pause) -> None:
        if not self.pauses:
            self.paused_at = monotonic()
        self.pauses |= {reason}

    def resume(self, reasons: frozenset[Pause]) -> None:
        if self.pauses and self.pauses <= reasons:
            self._meter.start()
        self.pauses -= reasons

    def start_round(self) -> None:
        sequence = self.sequence
        if self._parser.stopped or (sequence.segments and sequence.segments[-1].ends):
            self.finish("stop")
        elif sequence.tokens_left <= 0:
            self.finish("length")
        else:
            self._round = self.decoder.round(sequence)
            self.need = next(self._round)

    def found_cached(self, count: int) -> None:
        """The job has new cells, in which `count` of its need's tokens are computed already."""
        total = len(self.need.tokens)
        self._reading = not self.sequence.segments or total - count > self.need.rows
        self._meter.start()
        self._meter.found_cached(count)
        if self._reading:
            self.generation.emit(self._meter.progress(total, count))

    def advance(self, span: Span, logits: Logits) -> None:
        self._meter.step(len(span.tokens), reading=self._reading)
        if self._reading:
            processed = span.start + len(span.tokens)
            self.generation.emit(self._meter.progress(len(self.need.tokens), processed))
        if not span.rows:
            return
        try:
            self.need = self._round.send(logits)
        except StopIteration as end:
            self._commit(end.value)

    def finish(self, reason: FinishReason) -> None:
        if (rest := self._parser.flush()) != Text("", ()):
            self._emit_text(rest)
        sequence = self.sequence
        result = Result(
            text="".join(event.text for event in self._texts),
            tokens=tuple(sequence.answer),
            finish_reason=reason,
            exact=self.decoder.exact,
            seed=sequence.seed,
            timings=self._meter.timings(len(sequence.answer)),
            logprobs=tuple(entry for segment in sequence.segments for entry in segment.logprobs),
            truncated_messages=sequence.truncated_messages,
            thinking="".join(event.thinking for event in self._texts),
            tool_calls=tuple(call for event in self._texts for call in event.tool_calls),
        )
        self.generation.emit(Done(result))

    def fail(self, error: TenutoError) -> None:
        self.generation.emit(Failed(error))

    def _commit(self, segment: Segment) -> None:
        # Choosing to end takes a step too.
        self._meter.committed(len(segment.tokens) or 1, reading=self._reading)
        self._reading = False
        self.sequence.append(segment)
        self._publish(segment)
        self.start_round()

    def _publish(self, segment: Segment) -> None:
        if segment.tokens:
            self._emit_text(self._parser.feed(segment))

    def _emit_text(self, event: Text) -> None:
        self._texts.append(event)
        if self.phrase_ends and self.phrase_ends(event.text):
            self.phrase_ends, self.at_phrase_end = None, True
        self.generation.emit(event)
