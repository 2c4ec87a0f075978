"""What fingers that know Ollama type."""

import io
import sys

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

from support.puppet import Puppet
from tenuto import __version__
from tenuto.cli import main
from tenuto.store import Store

THINKER = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"


class Keyboard(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def run(tiny, monkeypatch, capsys):
    Store().pull(tiny(), name="tiny", template=THINKER)
    Puppet(monkeypatch).says("<think>Hmm</think>Yes")
    monkeypatch.setattr(sys, "stdin", Keyboard())

    def command(*words, typed=()):
        with create_pipe_input() as keys, create_app_session(keys):
            keys.send_text("".join(f"{line}\r" for line in typed) + "\x04")
            with pytest.raises(SystemExit, match="0"):
                main(words)
        return capsys.readouterr()

    return command


def test_other_spellings_of_commands(run):
    assert run("ls").out == run("list").out != ""
    assert run("-v").out == f"tenuto {__version__}\n"
    assert run("help").out == run("--help").out
    assert run("help", "run").out == run("run", "--help").out
    assert run("help", "start").out == run("start", "-h").out == run("serve", "--help").out


def test_verbose_and_hidethinking(run):
    usual, other = run("run", "tiny", "Hi"), run("run", "tiny", "Hi", "--verbose", "--hidethinking")
    assert usual.out == other.out == "Yes\n"
    assert ("Hmm" in usual.err, "eval count:" in usual.err) == (True, False)
    assert ("Hmm" in other.err, "eval count:           21 token(s)" in other.err) == (False, True)


def test_set_verbose_nohistory_and_show(run, home):
    typed = ["a", "/set verbose", "/set nohistory", "secret", "/set quiet", "/set history", "b"]
    out, err = run("run", "tiny", typed=[*typed, "/show info", "/show template", "/show"])
    assert err.count("prompt eval count") == 1
    kept = (home / "history").read_text()
    assert ("+a\n" in kept, "secret" in kept, "+b\n" in kept) == (True, False, True)
    assert "architecture" in out and THINKER in out and "Say what to /show" in err


def test_load_takes_a_model_and_keeps_the_chat_if_that_fails(run, tiny, tmp_path):
    Store().pull(tiny(kind="Q8_0"), name="other")
    (broken := tmp_path / "broken.gguf").write_bytes(
        tiny().read_bytes().replace(b"attn_q", b"attn_x")
    )
    typed = ["a", "/load typo", f"/load {broken}", "/stats", "/load other", "b", "/stats"]
    err = run("run", "tiny", typed=typed).err
    assert "no saved chat or model 'typo'" in err and "Cannot load" in err
    models = [line.split()[1] for line in err.splitlines() if line.startswith("Model:")]
    assert (models, "Messages: 4" in err) == (["tiny", "other"], True)
