"""What the server has done, for Prometheus and for the log. Neither is ever given a user's text."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from tenuto.server.errors import log
from tenuto.server.redaction import as_text, reason_of, without_values
from tenuto.server.requests.tracked import TrackedRequest

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 180)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "tenuto", registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(name, meaning, labels, "tenuto", registry=registry)

        self.requests = counter("http_requests", "Requests answered", "route", "status")
        self.generations = gauge("generations", "Requests at work", "state")
        self.memory = gauge("model_memory_bytes", "The most that a model may take", "model")
        self.budget = gauge("memory_budget_bytes", "For all models")
        self.cells_used = gauge("kv_cells_used", "Tokens in a model's KV pool", "model")
        self.cells = gauge("kv_cells", "Tokens that it has room for", "model")
        self.step_seconds = gauge("step_seconds", "For how long the current step has run", "model")
        self._ended = counter("generations_ended", "Requests that ended", "state")
        self._tokens = counter("tokens", "Tokens read, cached or written", "model", "kind")
        self._guesses = counter("draft_tokens", "Tokens drafted, or accepted", "model", "kind")
        self._seconds = counter("compute_seconds", "Spent reading or writing", "model", "kind")
        self._first_token = Histogram(
            "first_token_seconds",
            "From a request to its first chunk",
            ["model"],
            "tenuto",
            registry=registry,
            buckets=_SECONDS,
        )

    def record(self, request: TrackedRequest) -> None:
        """Only a model that exists becomes a label, so clients cannot make up more of them."""
        transcript, model = request.transcript, request.model_name
        self._ended.labels(request.state).inc()
        if not model:
            return
        if transcript.first_text_at is not None:
            self._first_token.labels(model).observe(transcript.first_text_at - request.began)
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
            log.info(
                "%s: %s after %d tokens at %.1f/s; prompt: %d at %.0f/s, %d cached",
                subject,
                result.finish_reason,
                timings.predicted_n,
                timings.predicted_per_second,
                timings.prompt_n,
                timings.prompt_per_second,
                timings.cache_n,
            )
