"""A real server on loopback, in a thread of the test's own process."""

from contextlib import ExitStack

import pytest

from support.puppet import Puppet
from support.serving import Running
from tenuto.store import Store


@pytest.fixture
def serve(tiny):
    """`serve(**config)` starts a server. Its store has a random-weight model called `tiny`."""
    Store().pull(tiny(), name="tiny")
    with ExitStack() as servers:
        yield lambda **config: servers.enter_context(Running(**config))


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def puppet(serve, monkeypatch):
    """It needs `serve` so that it lets go before the servers stop."""
    puppet = Puppet(monkeypatch)
    yield puppet
    puppet.free()
