"""The engine's end of a generation: runs its decoder's rounds, and turns commits into events."""

from time import perf_counter

from tenuto.decoding.decoder import Decoder, Need
from tenuto.engine.generation import Generation
from tenuto.errors import TenutoError
from tenuto.events import Done, Failed, FinishReason, PromptProgress, Result, Text, Timings
from tenuto.model import Logits
from tenuto.sequence import Segment, Sequence
from tenuto.text.stream import TextStream


class Job:
    """While it is not finished, `need` is what its round is waiting for."""

    need: Need

    def __init__(self, sequence: Sequence, decoder: Decoder, generation: Generation) -> None:
        self.sequence = sequence
        self.generation = generation
        self._decoder = decoder
        self._stream = TextStream(sequence.settings.stop)
        self._text: list[str] = []
        self._cached = self._processed = 0
        self._started_at: float | None = None
        self._first_commit_at = self._last_step_at = 0.0

    @property
    def finished(self) -> bool:
        return self.generation.finished

    def start_round(self) -> None:
        if self.sequence.tokens_left <= 0:
            self.finish("length")
        else:
            self._round = self._decoder.round(self.sequence)
            self.need = next(self._round)

    def computed(self, count: int) -> None:
        """Tells the job how many of its need's tokens are in the cache."""
        self._last_step_at = perf_counter()
        if self.sequence.segments:
            return
        if self._started_at is None:
            self._started_at, self._cached = self._last_step_at, count
        total = len(self.sequence.prompt)
        self._cached, self._processed = min(self._cached, count), min(count, total)
        elapsed_ms = (self._last_step_at - self._started_at) * 1000
        self.generation.emit(PromptProgress(total, self._cached, self._processed, elapsed_ms))

    def receive(self, logits: Logits) -> None:
        try:
            self.need = self._round.send(logits)
        except StopIteration as end:
            self._commit(end.value)

    def finish(self, reason: FinishReason) -> None:
        if rest := self._stream.flush():
            self._emit_text(Text(rest, ()))
        sequence = self.sequence
        result = Result(
            text="".join(self._text),
            tokens=tuple(sequence.answer),
            finish_reason=reason,
            exact=self._decoder.exact,
            seed=sequence.seed,
            timings=self._timings(),
            logprobs=tuple(entry for segment in sequence.segments for entry in segment.logprobs),
            truncated_messages=sequence.truncated_messages,
        )
        self.generation.emit(Done(result))

    def fail(self, error: TenutoError) -> None:
        if not self.finished:
            self.generation.emit(Failed(error))

    def _commit(self, segment: Segment) -> None:
        if not self.sequence.segments:
            self._first_commit_at = self._last_step_at
        self.sequence.append(segment)
        if segment.tokens:
            self._emit_text(Text(self._stream.feed(segment.data), segment.tokens, segment.logprobs))
        if segment.ends or self._stream.stopped:
            self.finish("stop")
        else:
            self.start_round()

    def _emit_text(self, event: Text) -> None:
        self._text.append(event.text)
        self.generation.emit(event)

    def _timings(self) -> Timings:
        segments = self.sequence.segments
        read_at = self._first_commit_at if segments else self._last_step_at
        prompt_s = read_at - (self._started_at or read_at)
        predicted_s = self._last_step_at - read_at
        prompt_n = self._processed - self._cached
        # The first token comes with the prompt's last step, and choosing to end takes a step too.
        timed = sum(len(segment.tokens) + segment.ends for segment in segments[1:])
        return Timings(
            cache_n=self._cached,
            prompt_n=prompt_n,
            prompt_ms=prompt_s * 1000,
            prompt_per_second=prompt_n / prompt_s if prompt_s else 0.0,
            predicted_n=len(self.sequence.answer),
            predicted_ms=predicted_s * 1000,
            predicted_per_second=timed / predicted_s if predicted_s else 0.0,
        )
