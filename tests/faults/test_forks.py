"""After `os.fork`, the child's own models work and the parent's raise. Nothing hangs."""

import os
import subprocess
import sys

import pytest

from support.tiny import write_tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")


@pytest.mark.parametrize(
    "program",
    [
        "own_model_while_the_parent_computes",
        "own_model_though_a_lock_was_taken",
        "own_pause_to_disk",
        "the_parents_are_refused_and_unharmed",
    ],
)
def test_a_fork(program, tiny, tmp_path):
    embedding = write_tiny(tmp_path / "last.gguf", keys={"llama.pooling_type": 3})
    ended = subprocess.run(
        [sys.executable, "-m", "faults.forking", program, tiny(), embedding],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0 and "Traceback" not in ended.stderr, ended.stderr
