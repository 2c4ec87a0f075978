"""libllama ends the process on some bad files, so a new file first runs in a child process.

A good verdict is remembered. Losing one costs only another trial, so no stored one needs migrating:
its name depends on the version of the code that made it.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from tenuto import _native
from tenuto.backend.weights import Placement
from tenuto.errors import ModelFileError, StorageError, UnsupportedModelError
from tenuto.events import Progress, Report
from tenuto.files import atomic_write, home
from tenuto.header import Header
from tenuto.settings import CacheType

_VERSION = 1


@dataclass(frozen=True, slots=True)
class Verdict:
    exact: bool  # its logits are bit-identical however they are batched
    cell_bytes: int  # of state, for each token
    slot_bytes: int  # of state, for each conversation


def probe(
    header: Header, placement: Placement, threads: int, cache_type: CacheType, report: Report
) -> Verdict:
    """Raises if the model cannot be run this way."""
    record = _record_path(header, placement, cache_type)
    with suppress(OSError, ValueError, TypeError):
        return Verdict(**json.loads(record.read_bytes()))

    request = {
        "path": str(header.paths[0]),
        "placement": asdict(placement),
        "threads": threads,
        "cache_type": cache_type,
    }
    verdict = _run_trial(header, json.dumps(request), report)
    with suppress(OSError, StorageError):  # a read-only home is no reason not to run
        record.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(record) as file:
            file.write(json.dumps(asdict(verdict)).encode())
    return verdict


def _record_path(header: Header, placement: Placement, cache_type: CacheType) -> Path:
    files = [(str(path), path.stat()) for path in (*header.paths, Path(_native.__file__))]
    identity = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in files]
    key = json.dumps([_VERSION, identity, asdict(placement), cache_type])
    return home() / "verdicts" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def _run_trial(header: Header, request: str, report: Report) -> Verdict:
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
        return Verdict(**outcome["verdict"])
    if "error" in outcome:
        raise (UnsupportedModelError if outcome["unsupported"] else ModelFileError)(
            outcome["error"]
        )
    reason = re.sub(r"^\S+:\d+: ", "", complaints[-1]) if complaints else f"exit {child.returncode}"
    raise ModelFileError(
        f"{header.paths[0]} crashes llama.cpp ({reason:.200}). The file may be damaged, or memory "
        "ran out: get it again, or choose another build."
    )
