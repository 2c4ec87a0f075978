"""A trial's child is killed, runs out of memory or hangs: only the model's own failure is kept."""

import os
import shutil
import sys

import pytest

import tenuto
from support.tiny import write_tiny
from tenuto.backend import child, library

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it sends signals")

# Python runs this as it starts. The harm comes just before or after the child's first verdict.
SABOTEUR = """
import builtins, os, signal, time
say = builtins.print
def sabotaged(line, **options):
    if "verdict" in line:
        {after} and say(line, **options)
        {harm}
    say(line, **options)
builtins.print = sabotaged
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"
ACCIDENTS = [
    (KILL, tenuto.EngineError, "ended from outside, by signal 9"),
    ("os.kill(os.getpid(), signal.SIGTERM)", tenuto.EngineError, "by signal 15"),
    ("raise MemoryError", tenuto.MemoryLimitError, "Memory ran out"),
    ("say('what(): std::bad_alloc', flush=True); os.abort()", tenuto.MemoryLimitError, "ran out"),
    ("raise OSError('Too many open files')", tenuto.EngineError, "Too many open files"),
]


@pytest.fixture
def sabotage(tmp_path, monkeypatch):
    """Harms the children that start from now on. Without a harm, they are left alone again."""
    (folder := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def arrange(harm="pass", after=False):
        (folder / "sitecustomize.py").write_text(SABOTEUR.format(harm=harm, after=after))

    return arrange


@pytest.fixture
def path(tiny, tmp_path):
    return shutil.copyfile(tiny(), tmp_path / "new.gguf")


def outcome(path):
    """Whether it runs exactly, and whether it batches."""
    with tenuto.load(path, threads=1, progress=False) as model:
        return model.exact, model._host.plan.main.batches


@pytest.mark.parametrize(
    ("harm", "error", "words", "after"),
    [(*ACCIDENTS[0], False), *((*accident, True) for accident in ACCIDENTS)],
)
def test_an_accident_fails_the_load_and_is_forgotten(path, sabotage, harm, error, words, after):
    sabotage(harm, after)
    with pytest.raises(error, match=words):
        outcome(path)
    sabotage()
    assert outcome(path) == (True, True)


def test_a_trial_that_hangs_is_ended(path, sabotage, monkeypatch):
    sabotage("time.sleep(600)")
    with monkeypatch.context() as patch, pytest.raises(tenuto.EngineError, match="no progress"):
        patch.setattr(child, "SILENT_SECONDS", 1)
        outcome(path)
    sabotage()
    assert outcome(path) == (True, True)


def test_a_crash_that_repeats_is_the_models_own(path, sabotage):
    sabotage("os.abort()", after=True)
    assert outcome(path) == (True, False)
    sabotage(KILL)  # no trial is run again
    assert outcome(path) == (True, False)


def test_a_crash_that_does_not_repeat_is_not(path, sabotage, tmp_path):
    mark = str(tmp_path / "crashed")
    sabotage(f"os.path.exists({mark!r}) or (os.mkdir({mark!r}), os.abort())", after=True)
    assert outcome(path) == (True, True)


def test_a_killed_trial_of_an_embedder_does_not_blame_the_file(tmp_path, sabotage):
    path = write_tiny(tmp_path / "last.gguf", keys={"llama.pooling_type": 3})
    sabotage(KILL)
    with pytest.raises(tenuto.EngineError, match="ended from outside"):
        tenuto.load_embedder(path, threads=1)
    sabotage()
    tenuto.load_embedder(path, threads=1).close()


@pytest.mark.parametrize("embeds", [False, True])
@pytest.mark.parametrize("rebuilt", ["libllama.so", "libggml-cpu.so"])
def test_a_new_build_of_llama_cpp_gets_a_new_trial(tmp_path, monkeypatch, embeds, rebuilt):
    def is_tried():
        seen = []
        load(path, threads=1, progress=seen.append).close()
        return any("Checking" in getattr(event, "task", "") for event in seen)

    load = tenuto.load_embedder if embeds else tenuto.load
    path = write_tiny(tmp_path / "own.gguf", keys={"llama.pooling_type": 3} if embeds else {})
    for name in ("libllama.so", "libggml-cpu.so"):
        (tmp_path / name).touch()
    monkeypatch.setattr(library, "PATH", tmp_path / "libllama.so")
    assert (is_tried(), is_tried()) == (True, False)
    os.utime(tmp_path / rebuilt, (1, 1))
    assert is_tried()
