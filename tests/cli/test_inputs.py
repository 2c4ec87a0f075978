"""Files and pipes as people have them, and output in any encoding."""

import io
import json
import os
import sys
import threading

import pytest

from tenuto.cli import inputs, main
from tenuto.core.errors import SettingsError, TemplateError
from tenuto.store import Store
from tenuto.text.template import read_template

SAVED_AS = [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
SOURCE = "{% for line in 'aé' %}\n{{ line }}\n{% endfor %}\n"


def pipe_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "ascii"))


@pytest.mark.parametrize(("encoding", "newline"), [*SAVED_AS, ("utf-8", "\r")])
def test_piped_text_is_the_same_however_it_was_saved(encoding, newline, monkeypatch):
    pipe_in(monkeypatch, "Café\nau lait\n".replace("\n", newline).encode(encoding))
    assert inputs.read_question(["Why?"]) == "Café\nau lait\n\nWhy?"


def test_piped_text_is_never_garbled_in_silence(monkeypatch, capsys):
    for data in ("Café".encode("cp1252"), "Café".encode()[:-1]):
        pipe_in(monkeypatch, data)
        assert inputs.read_question(None) == "Caf\ufffd"
        assert "Convert it to UTF-8" in capsys.readouterr().err
    pipe_in(monkeypatch, "Café".encode("utf-16-le"))
    with pytest.raises(SettingsError, match="Convert it to UTF-8"):
        inputs.read_question(None)


def test_a_silent_pipe_is_pointed_out_and_then_read(monkeypatch):
    hinted, (reading, writing) = threading.Event(), os.pipe()

    class Listener(io.StringIO):
        def write(self, text):
            if "Waiting for piped input" in text:
                hinted.set()

    def write_late():
        with os.fdopen(writing, "w") as pipe:
            pipe.write("Late" if hinted.wait(30) else "")

    monkeypatch.setattr(inputs, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", Listener())
    threading.Thread(target=write_late).start()
    with os.fdopen(reading) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        assert inputs.read_question(None) == "Late"


@pytest.mark.parametrize(("encoding", "newline"), SAVED_AS)
def test_templates_and_schemas_are_the_same_however_they_were_saved(encoding, newline, home):
    schema = {"type": "object", "properties": {"é": {"type": "string"}}}
    texts = {
        "Ma clé.JINJA": SOURCE,
        "Ma clé.JSON": json.dumps(schema, indent=1, ensure_ascii=False),
    }
    for name, text in texts.items():
        (home.parent / name).write_text(text, encoding, newline=newline)
    assert read_template("~/Ma clé.JINJA").render({}) == "a\né\n"
    assert inputs.read_format("~/Ma clé.JSON") == schema


def test_names_may_be_in_any_case():
    assert read_template("ChatML") == read_template("chatml")
    assert inputs.read_format("JSON") == "json"


def test_a_template_may_be_in_the_json_of_transformers(tmp_path):
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps({"bos_token": "<s>", "chat_template": SOURCE}))
    assert read_template(path).source == SOURCE
    path.write_text(json.dumps({"chat_template": [{"name": "default", "template": SOURCE}]}))
    with pytest.raises(TemplateError, match="one chat template"):
        read_template(path)


@pytest.mark.parametrize(
    ("platform", "encoding", "written"),
    [("linux", "cp1252", b"\xe9?"), ("linux", "ascii", b"??"), ("win32", "cp1252", "é好".encode())],
)
def test_output_suits_its_encoding(platform, encoding, written, tiny, monkeypatch):
    Store().pull(tiny(), name="tiny", template="{{ 1 }}é好\n")
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding, newline="\n"))
    monkeypatch.setattr("tenuto.cli.sys", Elsewhere(platform))
    with pytest.raises(SystemExit, match="0"):
        main(["show", "tiny", "--template"])
    assert sys.stdout.buffer.getvalue() == b"{{ 1 }}" + written + b"\n"


class Elsewhere:
    """`sys` on another platform."""

    def __init__(self, platform):
        self.platform = platform

    def __getattr__(self, name):
        return getattr(sys, name)
