"""What the server has done, for Prometheus and for the log. Neither is ever given a user's text."""

from dataclasses import asdict
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from tenuto.server.errors import as_text, log, reason_of, without_values
from tenuto.server.requests.tracked import TrackedRequest

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 180)
_ANSWER = (
    "%(request_id)s %(model)s: %(finish_reason)s after %(predicted_n)d tokens at "
    "%(predicted_per_second).1f/s; prompt: %(prompt_n)d at %(prompt_per_second).0f/s, "
    "%(cache_n)d cached"
)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, namespace="tenuto", registry=self.registry)
        histogram = partial(Histogram, namespace="tenuto", registry=self.registry, buckets=_SECONDS)
        self.requests = counter("http_requests", "Requests answered", ["route", "status"])
        self._ended = counter("generations_ended", "Requests that ended", ["state"])
        self._tokens = counter("tokens", "Tokens read, cached or written", ["model", "kind"])
        self._guesses = counter("draft_tokens", "Tokens drafted, or accepted", ["model", "kind"])
        self._seconds = counter("compute_seconds", "Spent reading or writing", ["model", "kind"])
        self._first_token = histogram(
            "first_token_seconds", "From a request to its first chunk", ["model"]
        )

    def record(self, request: TrackedRequest) -> None:
        """Only a model that exists becomes a label, so clients cannot make up more of them."""
        transcript, model = request.transcript, request.model_name
        self._ended.labels(request.state).inc()
        if not model:
            return
        if transcript.first_text_seconds is not None:
            self._first_token.labels(model).observe(transcript.first_text_seconds)
        subject = f"{request.request_id} {as_text(model)}"
        for notice in transcript.notices:
            log.info("%s: %s", subject, without_values(notice))
        if transcript.error:
            log.warning("%s: failed: %s", subject, reason_of(transcript.error))
        for result in transcript.results.values():
            timings = result.timings
            self._tokens.labels(model, "read").inc(timings.prompt_n)
            self._tokens.labels(model, "cached").inc(timings.cache_n)
            self._tokens.labels(model, "written").inc(timings.predicted_n)
            self._guesses.labels(model, "drafted").inc(timings.draft_n)
            self._guesses.labels(model, "accepted").inc(timings.draft_n_accepted)
            self._seconds.labels(model, "read").inc(timings.prompt_ms / 1000)
            self._seconds.labels(model, "written").inc(timings.predicted_ms / 1000)
            fields = {"request_id": request.request_id, "model": as_text(model)}
            log.info(_ANSWER, fields | {"finish_reason": result.finish_reason} | asdict(timings))
