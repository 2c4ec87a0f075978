"""However a conversion is stopped, no target appears, and the next one ends in the same bytes."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import pytest

from support.checkpoints import write_checkpoint
from tenuto.core.errors import StorageError
from tenuto.core.events import Progress, ignore
from tenuto.store.convert import convert, writer

SMALL_STEPS = {"CHUNK_VALUES": 1000, "SYNC_BYTES": 8000}
KILLED_HALFWAY = f"""
import os, signal, sys
from pathlib import Path
from tenuto.store.convert import convert, writer

def report(progress):
    if progress.done_bytes > progress.total_bytes / 2:
        os.kill(os.getpid(), signal.SIGKILL)

vars(writer).update({SMALL_STEPS})
convert(Path(sys.argv[1]), Path(sys.argv[2]), "Q8_0", report)
"""


class Conversion:
    def __init__(self, folder):
        self.folder = write_checkpoint(folder / "checkpoint", "GraniteMoe").folder
        self.target = folder / "store/model.gguf"

    def interrupt(self):
        def report(progress):
            if progress.done_bytes > progress.total_bytes / 2:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            convert(self.folder, self.target, "Q8_0", report)

    def finish(self, quant="Q8_0"):
        """Checks the result against an undisturbed run, and returns the share that was reused."""
        assert not self.target.exists()
        events, undisturbed = [], self.folder.with_name("undisturbed.gguf")
        convert(self.folder, self.target, quant, events.append)
        convert(self.folder, undisturbed, quant, ignore)
        assert self.target.read_bytes() == undisturbed.read_bytes()
        assert list(self.target.parent.iterdir()) == [self.target]
        first = next(event for event in events if isinstance(event, Progress))
        return first.done_bytes / first.total_bytes


@pytest.fixture
def conversion(tmp_path, monkeypatch):
    for name, value in SMALL_STEPS.items():
        monkeypatch.setattr(writer, name, value)
    return Conversion(tmp_path)


def test_progress_rises_to_its_total_once(conversion):
    events = []
    convert(conversion.folder, conversion.target, "q8_0", events.append)
    done = [event.done_bytes for event in events]
    assert done[0] == 0 and done == sorted(set(done))
    assert {(event.task, event.total_bytes) for event in events} == {
        ("Converting to Q8_0", done[-1])
    }


def test_chunk_size_does_not_change_the_file(conversion, monkeypatch):
    convert(conversion.folder, conversion.target, "Q4_0", ignore)
    chunked = conversion.target.read_bytes()
    monkeypatch.setattr(writer, "CHUNK_VALUES", 2**30)
    convert(conversion.folder, conversion.target, "Q4_0", ignore)
    assert conversion.target.read_bytes() == chunked


def test_resumes_after_ctrl_c(conversion):
    conversion.interrupt()
    assert conversion.finish() > 0.4


def test_resumes_after_a_kill(conversion):
    command = [sys.executable, "-c", KILLED_HALFWAY, conversion.folder, conversion.target]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    assert conversion.finish() > 0.4


def test_bytes_past_the_journal_are_not_trusted(conversion):
    conversion.interrupt()
    with conversion.target.with_suffix(".gguf.partial").open("ab") as file:
        file.write(b"never synced")
    assert conversion.finish() > 0.4


@pytest.mark.parametrize("suffix", [".gguf.partial", ".gguf.journal"])
def test_starts_over_when_its_own_files_are_damaged(conversion, suffix):
    conversion.interrupt()
    os.truncate(conversion.target.with_suffix(suffix), 20)
    assert conversion.finish() == 0


def test_starts_over_with_other_weights(conversion):
    conversion.interrupt()
    write_checkpoint(conversion.folder, "GraniteMoe", seed=1)
    os.utime(conversion.folder / "model.safetensors", (1, 1))
    assert conversion.finish() == 0


def test_starts_over_with_another_quantization(conversion):
    conversion.interrupt()
    assert conversion.finish("Q4_0") == 0


@pytest.mark.parametrize(("room_bytes", "resumes"), [(1000, False), (100_000, True)])
def test_a_disk_that_fills_up(conversion, room_bytes, resumes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(StorageError, match=r"Cannot write .*model.gguf"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room_bytes, limits[1]))
        try:
            convert(conversion.folder, conversion.target, "Q8_0", ignore)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (conversion.finish() > 0) == resumes


def test_a_disk_that_is_too_small_is_told_up_front(conversion, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2000))
    with pytest.raises(StorageError, match=r"needs \d+ KB.*2.0 KB free"):
        convert(conversion.folder, conversion.target, "Q8_0", pytest.fail)


def test_memory_stays_below_one_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_VALUES", 2**12)
    checkpoint = write_checkpoint(tmp_path, num_hidden_layers=1, intermediate_size=2**14)
    tracemalloc.start()
    convert(tmp_path, tmp_path / "model.gguf", "F32", ignore)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < max(values.nbytes for values in checkpoint.weights.values())
