"""The engine's end of a generation: runs its decoder's rounds, and turns commits into events."""

from collections import Counter
from collections.abc import Callable
from enum import Enum, auto
from itertools import takewhile
from time import monotonic
from typing import Protocol

from tenuto.core.errors import EngineError, TenutoError
from tenuto.core.events import Done, Failed, FinishReason, Preview, Result, Text
from tenuto.core.model import Logits, Span, State
from tenuto.core.sequence import Segment, Sequence
from tenuto.core.sharing import Owner
from tenuto.decoding.decoder import Decoder, Need, Round
from tenuto.engine.generation import Generation
from tenuto.engine.meter import Meter
from tenuto.text.answer import AnswerParser


class Pause(Enum):
    """Why a job is left out of planning. It goes on when no reason is left."""

    USER = auto()
    PHRASE = auto()  # its reader is busy with a phrase
    READER = auto()  # its reader is far behind
    LOADING = auto()  # its state is on the way back from disk


class Swap(Protocol):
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
        swap: Swap,
        state: State | None = None,
    ) -> None:
        self.sequence = sequence
        self.owner = Owner.of(sequence)
        self.decoder = decoder
        self.generation = generation
        self.swap = swap
        self.state = state  # to be put into its next lease of the main model
        self.pauses: frozenset[Pause] = frozenset()
        self.paused_at = 0.0
        self.swapped_out = False  # its state is on disk
        self.lasting = False  # the user put it there, to outlive the engine
        self.running = False  # it holds cells, and is not merely waiting for some
        self.waited_steps = 0
        self.phrase_ends: Callable[[str], object] | None = None  # is fed the text as it comes
        self.at_phrase_end = False
        self._parser = AnswerParser(sequence)
        self._texts: list[Text] = []
        self._meter = Meter()
        self._reading = False  # its need is a prompt, or a catch-up after an eviction
        self._reader: object = None  # of a team, only this model's reading is reported
        self._processed = 0  # as last reported
        self._has_read = False  # in this round
        self._drafted = 0  # likewise
        self._preview = Preview("")
        for segment in sequence.segments:
            self._publish(segment)

    @property
    def finished(self) -> bool:
        return self.generation.finished

    @property
    def plain_answer(self) -> str:
        """Its text so far, unless it has also thought or called a tool."""
        plain = not any(event.thinking or event.tool_calls for event in self._texts)
        return "".join(event.text for event in self._texts) if plain else ""

    def pause(self, reason: Pause) -> None:
        if not self.pauses:
            self.paused_at = monotonic()
        self.pauses |= {reason}

    def resume(self, reasons: frozenset[Pause]) -> None:
        if self.pauses and self.pauses <= reasons:
            self._meter.start()
        self.pauses -= reasons

    def move(self, decoder: Decoder) -> None:
        """To another copy of its models."""
        self.decoder, self._reader = decoder, None

    def admit(self, admitted: bool) -> None:
        if admitted and not self.running:
            self._meter.start()
        self.running = admitted

    def start_round(self) -> None:
        sequence = self.sequence
        if self._has_ended:
            self.finish("stop")
        elif sequence.tokens_left <= 0 and not self.owner.is_draft:
            self.finish("length")
        else:
            self._round = (
                self._only_reading() if self.owner.is_draft else self.decoder.round(sequence)
            )
            self._has_read, self._drafted = False, 0
            self._go_on(None)

    def found_cached(self, count: int) -> None:
        """The job has new cells, in which `count` of its need's tokens are computed already."""
        need, total = self.need, len(self.need.tokens) - self.need.tentative
        self._reader = self._reader or (None if need.aside else (need.model, need.adapter))
        if (need.model, need.adapter) != self._reader:
            return
        self._meter.found_cached(min(count, total))
        self._reading = not self.sequence.segments or total - count > 1
        if self._reading:
            self._processed = min(count, total)
            self.generation.emit(self._meter.progress(total, self._processed))

    def encoded(self, processed: int) -> None:
        """An image's tokens count as they are encoded, which takes longer than reading them."""
        self._meter.step(0, reading=True)
        if self._reading and processed > self._processed:
            self._processed = processed
            self.generation.emit(self._meter.progress(len(self.need.tokens), processed))

    def advance(self, span: Span, logits: Logits) -> None:
        need, total = self.need, len(self.need.tokens) - self.need.tentative
        processed = min(span.start + len(span.tokens), total)
        read = max(0, processed - span.start) if self._reading else 0
        self._meter.step(read, reading=self._reading or not self.sequence.segments)
        if self._reading:
            self.generation.emit(self._meter.progress(total, max(processed, self._processed)))
        if span.rows:
            self._has_read |= self._reading or not self.sequence.segments
            self._reading = False
            self._drafted += 0 if need.aside else span.rows - 1
            self._go_on(logits)

    def finish(self, reason: FinishReason) -> None:
        if (rest := self._parser.flush()) != Text("", ()):
            self._emit_text(rest)
        sequence, segments = self.sequence, self.sequence.segments
        result = Result(
            text="".join(event.text for event in self._texts),
            tokens=tuple(sequence.answer),
            finish_reason=reason,
            exact=self.decoder.exact and sequence.exact,
            seed=sequence.seed,
            timings=self._meter.timings(len(sequence.answer)),
            logprobs=tuple(entry for segment in segments for entry in segment.logprobs),
            truncated_messages=sequence.truncated_messages,
            thinking="".join(event.thinking for event in self._texts),
            tool_calls=tuple(call for event in self._texts for call in event.tool_calls),
            mixed_ids=any(segment.model in sequence.prompts for segment in segments),
            tokens_by_model=dict(Counter(s.model for s in segments if s.model and s.tokens)),
            stop=self._parser.stop,
        )
        self.generation.emit(Done(result))

    def fail(self, error: Exception) -> None:
        if not isinstance(error, TenutoError):
            cause, error = error, EngineError(f"Tenuto failed: {error!r}. Please report this bug.")
            error.__cause__ = cause
        self.generation.emit(Failed(error))

    @property
    def _has_ended(self) -> bool:
        segments = self.sequence.segments
        return self._parser.stopped or bool(segments and segments[-1].ends)

    def _only_reading(self) -> Round:
        """Computes all that a first token would take, and commits nothing."""
        branch = self.sequence.branch()
        branch.max_tokens = 1
        yield from self.decoder.round(branch)
        return []

    def _go_on(self, logits: Logits | None) -> None:
        try:
            self.need = next(self._round) if logits is None else self._round.send(logits)
        except StopIteration as end:
            self._commit(end.value)
        else:
            if self.sequence.settings.preview and not self.need.aside:
                self._show(Preview(self._parser.peek(self.need.preview)))

    def _commit(self, segments: list[Segment]) -> None:
        """One by one, since a stop string may end the answer before the round's end."""
        if not segments:
            self.finish("length")
            return
        before = len(self.sequence.segments)
        for segment in takewhile(lambda _: not self._has_ended, segments):
            self.sequence.append(segment)
            self._publish(segment)
        count = len(self.sequence.segments) - before  # choosing to end takes a step too
        self._meter.committed(count, self._drafted, reading=self._has_read)
        self.start_round()

    def _show(self, preview: Preview) -> None:
        if preview != self._preview:
            self._preview = preview
            self.generation.emit(preview)

    def _publish(self, segment: Segment) -> None:
        if segment.tokens:
            self._emit_text(self._parser.feed(segment))

    def _emit_text(self, event: Text) -> None:
        self._texts.append(event)
        self._preview = self._preview.after(event.text)
        if self.phrase_ends and self.phrase_ends(event.text):
            self.phrase_ends, self.at_phrase_end = None, True
        self.generation.emit(event)
