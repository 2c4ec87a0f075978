"""Runs a trial in a process of its own, and reads its lines of JSON."""

import json
import os
import re
import subprocess
import sys

from tenuto import errors
from tenuto.errors import ModelFileError, UnsupportedModelError
from tenuto.events import Progress, Report
from tenuto.header import Header

_CHECKING = "Checking the model, this once"


def run_trial(
    module: str, header: Header, request: str, report: Report, task: str = _CHECKING
) -> object:
    """Runs `python -m module request`, and returns its last verdict."""
    total_bytes = header.size_bytes
    report(Progress(task, 0, total_bytes))
    outcome, complaints = {}, []
    with subprocess.Popen(
        [sys.executable, "-P", "-m", module, request],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "GGML_NO_BACKTRACE": "1"},
    ) as child:
        assert child.stdout
        try:
            for line in child.stdout:
                if line.startswith(b'{"done_bytes"'):  # the bar stays until the trial is over
                    report(Progress(task, json.loads(line)["done_bytes"] * 9 // 10, total_bytes))
                elif line.startswith(b'{"'):
                    outcome = json.loads(line)
                else:
                    complaints.append(line.decode(errors="replace").strip())
        except BaseException:
            child.kill()
            raise
    report(Progress(task, total_bytes, total_bytes))

    if "verdict" in outcome:
        return outcome["verdict"]
    if "error" in outcome:
        usual = UnsupportedModelError if outcome.get("unsupported") else ModelFileError
        raise getattr(errors, outcome.get("kind", ""), usual)(outcome["error"])
    reason = re.sub(r"^\S+:\d+: ", "", complaints[-1]) if complaints else f"exit {child.returncode}"
    raise ModelFileError(
        f"{header.paths[0]} crashes llama.cpp ({reason:.200}). The file may be damaged, or memory "
        "ran out: get it again, or choose another build."
    )
