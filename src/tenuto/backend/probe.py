"""libllama ends the process on some bad files, so a new file first runs in a child process."""

import json
import os
import re
import subprocess
import sys
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from tenuto import __version__, _native
from tenuto.backend.weights import Placement
from tenuto.errors import ModelFileError, UnsupportedModelError
from tenuto.events import Progress, Report
from tenuto.header import Header
from tenuto.memo import remembered
from tenuto.settings import CacheType


@dataclass(frozen=True, slots=True)
class Verdict:
    exact: bool  # its logits are bit-identical however they are batched
    batches: bool  # several conversations can share a step
    cell_bytes: int  # of state, for each token
    slot_bytes: int  # of state, for each conversation
    window: int  # of its sliding-window layers; 0 if there are none
    rewinds: bool  # its state can always be cut back to fewer tokens


def probe(
    header: Header, placement: Placement, threads: int, cache_type: CacheType, report: Report
) -> Verdict:
    """Raises if the model cannot be run this way. A good verdict is remembered."""
    how = {"placement": asdict(placement), "cache_type": cache_type}
    request = json.dumps({"path": str(header.paths[0]), "threads": threads, **how})
    files = [path.stat() for path in (*header.paths, Path(_native.__file__))]
    question = [[field.name for field in fields(Verdict)], __version__, how]
    return Verdict(**remembered(question, files, lambda: _run_trial(header, request, report)))


def _run_trial(header: Header, request: str, report: Report) -> object:
    task, total_bytes = "Checking the model, this once", header.size_bytes
    report(Progress(task, 0, total_bytes))
    outcome, complaints = {}, []
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "tenuto.backend.trial", request],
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
        raise (UnsupportedModelError if outcome["unsupported"] else ModelFileError)(
            outcome["error"]
        )
    reason = re.sub(r"^\S+:\d+: ", "", complaints[-1]) if complaints else f"exit {child.returncode}"
    raise ModelFileError(
        f"{header.paths[0]} crashes llama.cpp ({reason:.200}). The file may be damaged, or memory "
        "ran out: get it again, or choose another build."
    )
