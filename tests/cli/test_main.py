import errno
import subprocess
import sys

import pytest

from tenuto.cli import main, run
from tenuto.core.errors import ModelFileError


def exit_status(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(arguments)
    return ended.value.code


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "tenuto", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "llama_cpp", "rich", "prompt_toolkit", "jinja2", "httpx"}


def test_no_command_shows_the_help(capsys):
    assert exit_status() == 0
    assert "Commands:" in capsys.readouterr().out


def test_version(capsys):
    assert exit_status("--version") == 0
    assert capsys.readouterr().out.startswith("tenuto ")


def test_a_usage_error_is_two_lines(capsys):
    assert exit_status("run", "--seeed", "1") == 2
    cause, way_out = capsys.readouterr().err.splitlines()
    assert "--seed" in cause
    assert "--help" in way_out


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (ModelFileError("It is cut \x1b[2Joff."), 1, "Error: It is cut \\x1b[2Joff.\n"),
        (OSError(errno.ENOSPC, "No space"), 1, f"Error: [Errno {errno.ENOSPC}] No space.\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_a_failure_has_no_traceback(error, status, message, monkeypatch, capsys):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(run, "read_question", fail)
    assert exit_status("run", "./model.gguf") == status
    assert capsys.readouterr().err == message
