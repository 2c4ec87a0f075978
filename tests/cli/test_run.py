import io
import json
import os
import signal
import subprocess
import sys

import pytest

from tenuto.cli import main
from tenuto.core import memo

QUESTION = "What is the capital of France?"


@pytest.fixture
def tenuto_run(monkeypatch, capsys):
    def run(*arguments, piped=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
        with pytest.raises(SystemExit) as ended:
            main(["run", *map(str, arguments), "--threads", "1", "--context", "256"])
        return ended.value.code, *capsys.readouterr()

    return run


def start_long_answer(model):
    command = [sys.executable, "-m", "tenuto", "run", model, "Write a very long story."]
    return subprocess.Popen(
        [*command, "--threads", "1", "--temperature", "0"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"TENUTO_HOME": str(memo.home())},  # where the model has had its trial
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # `&` ignores it
    )


@pytest.mark.parametrize(
    ("arguments", "piped", "problem"),
    [
        ([], b" \n", "no prompt"),
        ([], b"\x89PNG\0\0", "not text"),
        (["Hi", "--temperature", "-1"], b"", "temperature must be"),
        (["Hi", "--memory-limit", "lots"], b"", "such as 4GB"),
        (["Hi", "--template", "chatlm"], b"", "no template 'chatlm'"),
    ],
)
def test_a_mistake_is_found_before_the_model_is_looked_for(
    arguments, piped, problem, tenuto_run, tmp_path
):
    status, out, err = tenuto_run(tmp_path / "absent.gguf", *arguments, piped=piped)
    assert (status, out) == (1, "")
    assert problem in err
    assert len(err.splitlines()) <= 2


@pytest.mark.real
def test_one_answer_and_its_speed(smollm2, tenuto_run):
    status, out, err = tenuto_run(smollm2, *QUESTION.split(), "--temperature", 0, "--stop", ".")
    assert status == 0
    assert out.endswith("Paris\n")
    assert "tokens/s" in err


@pytest.mark.real
def test_json_and_piped_input_before_the_prompt(smollm2, tenuto_run):
    options = ["--json", "--temperature", 0, "--seed", 5, "--max-tokens", 3]
    piped = json.loads(tenuto_run(smollm2, QUESTION, *options, piped="Aé\n".encode("utf-16"))[1])
    given = json.loads(tenuto_run(smollm2, f"Aé\n\n{QUESTION}", *options)[1])
    assert piped["text"] == given["text"]
    assert piped["timings"]["prompt_n"] == given["timings"]["cache_n"] + 1
    assert (len(given["tokens"]), given["finish_reason"], given["seed"]) == (3, "length", 5)
    assert isinstance(given["exact"], bool)


@pytest.mark.real
def test_a_prompt_longer_than_the_context_is_refused(smollm2, tenuto_run):
    status, out, err = tenuto_run(smollm2, piped=b"word " * 1000)
    assert (status, out) == (1, "")
    assert "context holds 256" in err


@pytest.mark.real
def test_ctrl_c_ends_one_answer_quietly(smollm2):
    with start_long_answer(smollm2) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate()
    assert process.returncode == 130
    assert err.splitlines()[-1].startswith(b"Stopped.")


@pytest.mark.real
def test_a_reader_that_goes_away_ends_the_answer_quietly(smollm2):
    with start_long_answer(smollm2) as process:
        process.stdout.close()
        err = process.stderr.read()
    assert process.returncode == 1
    assert b"Error" not in err
