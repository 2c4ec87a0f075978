"""Real workers on loopback, each in a process of its own."""

import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def running_worker(*flags, port=0, device="cpu"):
    """Yields the process, with its `address`."""
    command = [sys.executable, "-m", "tenuto", "worker", f"--port={port}", f"--device={device}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--threads=1", *flags], **pipes) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("Listening on "), process.stderr.read()
            process.address = line.split()[-1]
            yield process
        finally:
            process.kill()
