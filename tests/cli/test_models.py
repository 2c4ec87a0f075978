"""`pull`, `list`, `show` and `rm`, as a user runs them."""

import json
import math
import subprocess
import sys

import pytest

from support.ggufs import gguf_bytes, write_gguf
from support.servers import FileServer, Registry
from tenuto.store import Store


@pytest.fixture(autouse=True)
def registry(monkeypatch):
    with FileServer() as storage, Registry(storage) as server:
        monkeypatch.setenv("TENUTO_REGISTRY", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


def tenuto(*arguments, status=0):
    command = [sys.executable, "-m", "tenuto", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == status, done.stderr
    return done


def test_a_models_life(registry, tmp_path):
    registry.publish("library/m:1b", model=gguf_bytes("Q4_0"), params=b'{"top_k": 3}')
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    pulled = tenuto("pull", "m:1b", "--as", "mine", "--template", tmp_path / "chat.jinja")
    assert pulled.stdout.endswith("tenuto run mine\n")
    assert tenuto("list").stdout.splitlines()[1].split()[:3] == ["mine", "0K", "Q4_0"]
    facts = json.loads(tenuto("show", "mine", "--json").stdout)
    assert facts["path"] == str(Store().find("mine").path)
    assert (facts["parameters"], facts["context_length"]) == ({"top_k": 3}, 2048)
    assert tenuto("show", "mine", "--template").stdout == "{{ messages }}\n"
    tenuto("rm", "mine")
    assert json.loads(tenuto("list", "--json").stdout) == []


def test_one_bad_model_does_not_break_the_list(tmp_path):
    for name in ("bad", "good"):
        Store().pull(write_gguf(tmp_path / f"{name}.gguf")[0])
    (tmp_path / "bad.gguf").write_bytes(b"GGUF\3\0\0\0" + b"\xff" * 99)
    listed = tenuto("list", "--json")
    assert [model["name"] for model in json.loads(listed.stdout)] == ["good"]
    assert "bad is left out" in listed.stderr


def test_a_models_text_is_only_ever_text(registry):
    model = gguf_bytes(metadata={"odd": math.inf})
    registry.publish("library/m:latest", model=model, system=b"[red]\x1b[2J")
    Store().pull("m")
    assert "[red]\\x1b[2J" in tenuto("show", "m").stdout
    assert json.loads(tenuto("show", "m", "--json").stdout)["metadata"]["odd"] is None


def test_a_bad_template_is_refused_before_the_download(registry, tmp_path):
    (tmp_path / "chat.jinja").write_text("{% if %}")
    assert (
        "chat.jinja" in tenuto("pull", "m", "--template", tmp_path / "chat.jinja", status=1).stderr
    )
    assert not registry.requests


@pytest.mark.parametrize("command", ["show", "rm"])
def test_an_unknown_name_is_a_short_error(command):
    done = tenuto(command, "absent", status=1)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert "absent" in done.stderr
