"""The prompt cache with real pools, other processes, and weights that change."""

import json
import shutil
import subprocess
import sys

import pytest

import tenuto
from support.serving import eventually
from support.tiny import ARCHITECTURES, write_tiny
from tenuto.cli import main
from tenuto.engine import engine
from tenuto.engine.prompts import folder
from tenuto.store import Store

TEXT = " ".join(map(str, range(120)))
ASK = {"max_tokens": 6, "seed": 1, "logprobs": True, "ignore_eos": True}
SCRIPT = """
import sys, tenuto
model = tenuto.load(sys.argv[1])  # and it is never closed
result = model.chat(sys.argv[2], max_tokens=6, seed=1, ignore_eos=True).result()
print([result.timings.cache_n, *result.tokens])
"""


def answer(path, text=TEXT, **options):
    with tenuto.load(path, **options) as model:
        return model.chat(text, **ASK).result()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_second_load_reads_little_and_says_the_same(tiny, architecture):
    first, second = (answer(tiny(architecture), context=size) for size in (512, 450))
    assert (first.timings.cache_n, second.logprobs) == (0, first.logprobs)
    assert second.timings.prompt_n <= 8


def test_two_processes_write_at_once_and_a_third_finds_it(tiny):
    command = [sys.executable, "-c", SCRIPT, tiny(), TEXT]
    both = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    said = [json.loads(process.communicate()[0])[1:] for process in both]
    third = answer(tiny())
    assert (said, third.timings.prompt_n) == ([list(third.tokens)] * 2, 1)


def test_it_follows_the_weights_and_the_arithmetic_and_not_the_name(tiny, tmp_path, monkeypatch):
    path = shutil.copy(tiny(), tmp_path / "model.gguf")
    answer(path)
    monkeypatch.setattr("tenuto.hosting.host.__version__", "99")
    assert answer(tiny()).timings.prompt_n == 1
    assert answer(path, cache_type="q8_0").timings.cache_n == 0
    write_tiny(path, seed=5)
    other = answer(path)
    assert (other.timings.cache_n, other.logprobs) == (0, answer(path, prompt_cache="off").logprobs)
    monkeypatch.setattr("tenuto.hosting.prompts.ARITHMETIC", 0)
    assert answer(path).timings.cache_n == 0


def test_a_long_conversation_reaches_the_disk_once_the_model_is_idle(tiny, monkeypatch):
    monkeypatch.setattr(engine, "IDLE_SECONDS", 0)
    with tenuto.load(tiny()) as model:
        model.chat(TEXT, **ASK).result()
        eventually(lambda: any(any(one.folder.glob("*.entry")) for one in folder.kept()))
        assert answer(tiny()).timings.prompt_n == 1


def test_off_leaves_nothing_and_a_wrong_size_is_refused(tiny, home, monkeypatch):
    answer(tiny(), prompt_cache="off")
    monkeypatch.setenv("TENUTO_PROMPT_CACHE", "Off")
    answer(tiny())
    assert not (home / "prompts").exists()
    with pytest.raises(tenuto.SettingsError, match="such as 10GB, or off"):
        answer(tiny(), prompt_cache="much")


def test_rm_takes_a_models_prompts_along_and_one_command_all(tiny, capsys):
    def run(*words):
        with pytest.raises(SystemExit, match="0"):
            main(words)
        return capsys.readouterr().out

    for name in ("llama", "gemma2"):
        answer(Store().pull(tiny(name), name=name).name)
    run("rm", "llama")
    assert [one["name"] for one in json.loads(run("cache", "--json"))["models"]] == ["gemma2"]
    assert run("cache", "--clear").startswith("Deleted") and not folder.kept()
