import itertools

import pytest

from tenuto.decoding import draft_budget


@pytest.fixture(autouse=True)
def _scripted_time(monkeypatch):
    """Guesses reach far, by the step times that a test sets. Every step seems equally long to the
    engine, so that its models take turns in a fixed order."""
    monkeypatch.setattr(draft_budget, "MAX_GUESSES", 24)
    monkeypatch.setattr("tenuto.engine.runner.perf_counter_ns", itertools.count(0, 1000).__next__)
