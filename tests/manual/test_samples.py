"""Follows each page from top to bottom, as a reader would, in an empty folder and a new home."""

import io
import runpy
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

from support.adapters import write_lora
from support.checkpoints import write_checkpoint
from support.manual import MANUAL, REPOSITORY, commands, samples
from support.servers import closed_address
from support.serving import Running
from support.sighted import picture
from support.stand_ins import lend_downloads, stand_in
from support.tiny import write_tiny
from tenuto.cli import main
from tenuto.core.events import ignore
from tenuto.core.files import read_text
from tenuto.diagnose.calibration.prompts import read_prompts
from tenuto.store.modelfile import parse_modelfile
from tenuto.store.team_file import read_team
from tenuto.text.template import read_template

USUAL_PORT = 11434
REAL_TOKENS = {"getting-started.md": 8, "http.md": 16, "pause-and-voice.md": 8, "structured.md": 40}
READERS = {
    "toml": read_team,
    "json": read_prompts,
    "jinja": lambda path: read_template(path).check(),
    "dockerfile": lambda path: parse_modelfile(read_text(path)).definition.checked(ignore),
}
SHORTER = {
    "bench": ["--rounds=1", "--prompt=16", "--generate=2", "--no-stock"],
    "calibrate": ["--max-tokens=8"],
}


class Keyboard(io.StringIO):
    def isatty(self):
        return True


class Reader:
    """Until a sample starts the server, its usual port stands for one where nothing listens."""

    def __init__(self, monkeypatch, capsys, resources):
        self._patch, self._capsys, self._resources = monkeypatch, capsys, resources
        self._url = closed_address()

    def follow(self, sample):
        if sample.language in READERS:
            assert sample.file, "Name it on the line before: <!-- file: NAME -->"
            Path(sample.file).write_text(sample.text, encoding="utf-8")
            READERS[sample.language](sample.file)
        elif sample.language == "python":
            exec(compile(self._here(sample.text), sample.place, "exec"), {"__name__": "__main__"})
        else:
            assert sample.language in ("sh", "console"), "Output is marked as `text`."
            for words, shown in commands(sample):
                self._capsys.readouterr()
                self._type(list(map(self._here, words)))
                if shown is not None:
                    assert self._capsys.readouterr().out.splitlines() == shown.splitlines()

    def _here(self, text):
        for host in ("localhost", "127.0.0.1"):
            text = text.replace(f"{host}:{USUAL_PORT}", urlsplit(self._url).netloc)
        return text

    def _type(self, words):
        match words:
            case ["tenuto", "serve"]:
                self._url = self._resources.enter_context(Running()).url
                self._patch.setenv("TENUTO_HOST", self._url)
            case ["tenuto", *arguments, "<", name]:
                self._tenuto(arguments, io.TextIOWrapper(io.BytesIO(Path(name).read_bytes())))
            case ["tenuto", command, *arguments] if command not in ("serve", "worker"):
                self._tenuto([command, *arguments, *SHORTER.get(command, ())], Keyboard())
            case ["curl", *arguments] if urlsplit(self._url).netloc in arguments[0]:
                quietly = ["curl", "-q", "--fail", "--silent", "--show-error", "--noproxy", "*"]
                assert b'"error"' not in subprocess.check_output([*quietly, *arguments])
            case ["python", script, *arguments]:
                self._patch.setattr(sys, "argv", [script, *arguments])
                runpy.run_path(str(REPOSITORY / script), run_name="__main__")
            case _:
                raise AssertionError(f"{words} cannot run here. Mark it: <!-- not run: REASON -->")

    def _tenuto(self, arguments, stdin):
        self._patch.setattr(sys, "stdin", stdin)
        with (
            create_pipe_input() as keys,
            create_app_session(keys),
            pytest.raises(SystemExit) as end,
        ):
            keys.send_text("Hello\r/bye\r")  # for a chat
            main(arguments)
        assert end.value.code == 0


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("small") / "small.gguf", seed=1)


@pytest.fixture
def _models(page, smollm2, tiny, small, sighted, kept_home, home, monkeypatch):
    """Random weights are quickest, and serve wherever an answer need not make sense."""
    usual = smollm2 if page.name in REAL_TOKENS else tiny(kind="Q8_0")
    stand_in("smollm2:360m", usual, max_tokens=REAL_TOKENS.get(page.name, 16), seed=1)
    stand_in("smollm2:1.7b", tiny(kind="Q8_0"), max_tokens=16, seed=1)
    stand_in("smollm2:135m", small)
    stand_in("HuggingFaceTB/SmolVLM-256M-Instruct", sighted(), max_tokens=16, seed=1)
    lend_downloads(kept_home, home, monkeypatch)


@pytest.fixture
def _folder(tiny, tmp_path, monkeypatch):
    """What the samples take the reader to have."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(REPOSITORY / "examples", "examples")
    Path("model.gguf").symlink_to(tiny(kind="Q8_0"))
    write_checkpoint(tmp_path / "my-finetune")
    picture().save("photo.jpg")
    write_lora(Path("maths.gguf"))
    Path("notes.txt").write_text("The meeting has moved to Friday.")


@pytest.fixture
def _no_other_server(monkeypatch):
    """A client that is given no address would find the developer's own Ollama."""
    connect = socket.socket.connect

    def checked(self, address):
        assert address[1] != USUAL_PORT, "Give the client its address, as localhost:11434."
        return connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", checked)


def runnable(page):
    return [one for one in samples(page) if not one.excuse and one.language != "text"]


@pytest.mark.real
@pytest.mark.usefixtures("_models", "_folder", "_no_other_server")
@pytest.mark.parametrize("page", [*filter(runnable, MANUAL)], ids=lambda page: page.name)
def test_the_samples_run(page, monkeypatch, capsys):
    with ExitStack() as resources:
        reader = Reader(monkeypatch, capsys, resources)
        for sample in runnable(page):
            try:
                reader.follow(sample)
            except Exception as error:
                error.add_note(f"In the sample at {sample.place}")
                raise
