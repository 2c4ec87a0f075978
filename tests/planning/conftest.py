from functools import cache

import pytest

from support.machines import laptop, write_shape
from tenuto.header import read_header
from tenuto.planning import survey


@pytest.fixture(scope="session")
def shape(tmp_path_factory):
    """`shape(name)` is the header of a large model."""
    folder = tmp_path_factory.mktemp("shapes")
    return cache(lambda name: read_header(write_shape(name, folder / f"{name}.gguf")))


@pytest.fixture
def samples(monkeypatch):
    """Stands in for the gauge: each measurement takes the next (rates, quiet), or the laptop's."""
    waiting = []

    def measure(*_):
        rates, quiet = waiting.pop(0) if waiting else (laptop().rates, True)
        return survey._Sample(rates, survey.time.time(), quiet)

    monkeypatch.setattr(survey, "_measure", measure)
    return waiting
