"""A mapped file is cut short amid a step: its model fails, and the process goes on."""

import os
import signal
import subprocess
import sys

import pytest

from support.tiny import write_tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there is SIGBUS handled")


def run(program, path):
    return subprocess.run(
        [sys.executable, "-m", "faults.cutting", program, path],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("program", "architecture", "keys"),
    [
        ("stock_kernels", "llama", {}),
        ("a_paged_model", "llama", {}),
        ("a_paged_model", "granitemoe", {}),
        ("a_load", "granitemoe", {}),
        ("an_embedder", "llama", {"llama.pooling_type": 3}),
        ("a_header", "llama", {}),
    ],
)
def test_the_process_goes_on(tmp_path, program, architecture, keys):
    ended = run(program, write_tiny(tmp_path / "own.gguf", architecture, keys=keys))
    assert ended.returncode == 0, ended.stderr


def test_a_fault_in_any_other_mapping_is_not_hidden(tmp_path):
    ended = run("somebody_elses_mapping", write_tiny(tmp_path / "own.gguf"))
    assert ended.returncode == -signal.SIGBUS
