"""Counts one generation's tokens and time. Time spent paused or queued is not its own."""

from time import perf_counter

from tenuto.core.events import PromptProgress, Timings


class Meter:
    def __init__(self) -> None:
        self._cached = self._read = self._written = self._drafted = self._accepted = 0
        self._reading_s = self._writing_s = 0.0
        self._answering = False
        self._since = perf_counter()

    def start(self) -> None:
        self._since = perf_counter()

    def found_cached(self, count: int) -> None:
        if not self._answering:
            self._cached = max(0, count - self._read)

    def step(self, tokens: int, *, reading: bool) -> None:
        """`reading`: the step was part of a prompt, or of catching up after an eviction."""
        before, self._since = self._since, perf_counter()
        if reading:
            self._read += tokens
            self._reading_s += self._since - before
        else:
            self._writing_s += self._since - before

    def committed(self, tokens: int, drafted: int, *, reading: bool) -> None:
        """A token that came with a prompt's last step is no measure of the speed of writing."""
        self._answering = True
        self._written += 0 if reading else tokens
        self._drafted += drafted
        self._accepted += min(tokens - 1, drafted)

    def progress(self, total: int, processed: int) -> PromptProgress:
        return PromptProgress(
            total, min(self._cached, processed), processed, self._reading_s * 1000
        )

    def timings(self, predicted_n: int) -> Timings:
        return Timings(
            cache_n=self._cached,
            prompt_n=self._read,
            prompt_ms=self._reading_s * 1000,
            prompt_per_second=self._read / self._reading_s if self._read else 0.0,
            predicted_n=predicted_n,
            predicted_ms=self._writing_s * 1000,
            predicted_per_second=self._written / self._writing_s if self._written else 0.0,
            draft_n=self._drafted,
            draft_n_accepted=self._accepted,
        )
