"""A key reaches the server that it was given for, and no other."""

import io
import sys
from contextlib import suppress

import pytest

import tenuto
from support.servers import FileServer, Reply
from tenuto.api.remote import probe
from tenuto.cli import main
from tenuto.core.address import parse_address
from tenuto.diagnose.bench.clients import client_for


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("TENUTO_API_KEY", "sesame")


@pytest.fixture
def stranger():
    with FileServer() as server:
        yield server


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
        with pytest.raises(SystemExit) as ended:
            main(arguments)
        return ended.value.code, capsys.readouterr().err

    return run


def keys_sent_to(server):
    assert server.requests
    return {request.headers.get("Authorization") for request in server.requests}


@pytest.mark.parametrize("words", [["run", "m", "Hi"], ["ps"], ["ps", "--generations"]])
def test_another_host_gets_only_its_own_key(stranger, command, words):
    command(*words, "--host", stranger.url)
    assert keys_sent_to(stranger) == {None}
    stranger.requests.clear()
    command(*words, "--host", stranger.url, "--api-key", "theirs")
    assert keys_sent_to(stranger) == {"Bearer theirs"}


def test_connect_and_bench_keep_the_key_from_another_host(stranger):
    with suppress(tenuto.TenutoError):
        tenuto.connect(stranger.url)
    with client_for(stranger.url) as client:
        client.get("/")
    assert keys_sent_to(stranger) == {None}


def test_ollamas_host_does_not_get_the_key(stranger, command, monkeypatch):
    monkeypatch.delenv("TENUTO_HOST")
    monkeypatch.setenv("OLLAMA_HOST", stranger.url)
    command("ps")
    assert keys_sent_to(stranger) == {None}


def test_a_redirect_does_not_carry_the_key(stranger, command, monkeypatch):
    with FileServer() as own:
        own.reply = lambda _: Reply(307, headers={"Location": stranger.url})
        monkeypatch.setenv("TENUTO_HOST", own.url)
        command("ps")
    assert (keys_sent_to(own), stranger.requests) == ({"Bearer sesame"}, [])


def test_a_refusal_says_how_to_give_the_key(serve, command, monkeypatch):
    url = serve(api_key="sesame").url
    status, message = command("stop", "tiny", "--host", url)
    assert (status, "--api-key" in message, f"TENUTO_HOST to {url}" in message) == (1, True, True)
    assert command("stop", "tiny", "--host", url, "--api-key", "sesame") == (0, "")
    monkeypatch.setenv("TENUTO_HOST", url)
    assert command("stop", "tiny", "--host", url) == (0, "")


@pytest.mark.parametrize(
    ("configured", "used", "is_tenuto", "sent"),
    [
        ("0.0.0.0:8000", "http://localhost:8000/v1", False, True),
        ("'https://Box.example/llm/'", "https://box.example:443/llm", False, True),
        ("https://box.example", "http://box.example:443", True, False),
        ("https://box.example/mine", "https://box.example/theirs", True, False),
        ("box.example:8000", "box.example:8001", True, False),
        ("", "localhost", True, True),
        ("", "localhost", False, False),
    ],
)
def test_which_addresses_are_the_same_server(configured, used, is_tenuto, sent, monkeypatch):
    """Only headers are made here: nothing is contacted."""
    from tenuto.api.remote.connection import authorization

    monkeypatch.setenv("TENUTO_HOST", configured)
    monkeypatch.setattr(probe, "is_tenuto", lambda _: is_tenuto)
    assert bool(authorization(parse_address(used), None)) is sent
