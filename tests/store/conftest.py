"""Both public addresses lead to loopback in every test here, whether it starts a server or not."""

import pytest

from support.servers import FileServer, Hub, Registry, closed_address
from tenuto.store import Store, http


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_ENDPOINT", closed_address())
    monkeypatch.setenv("TENUTO_REGISTRY", closed_address())
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setenv("HF_TOKEN", "hf_somebody")  # and not the developer's own
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(http, "RETRY_SECONDS", (0, 0))


@pytest.fixture
def store():
    return Store()


@pytest.fixture
def storage():
    with FileServer() as server:
        yield server


@pytest.fixture
def hub(storage, monkeypatch):
    with Hub(storage) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


@pytest.fixture
def registry(storage, monkeypatch):
    with Registry(storage) as server:
        monkeypatch.setenv("TENUTO_REGISTRY", server.url)
        yield server


@pytest.fixture
def stored_files(home):
    """The names of all the weights and leftovers in the home."""
    return lambda: sorted(
        path.name
        for folder in ("weights", "partial")
        for path in (home / folder).rglob("*")
        if path.is_file()
    )
