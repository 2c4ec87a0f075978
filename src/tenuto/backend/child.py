"""A trial in a process of its own, since libllama ends the process on some bad files.

The child is `python -m MODULE REQUEST`. It writes lines of JSON: progress, and then verdicts or an
error, of which the last counts. Any other line is llama.cpp's complaint.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping

from tenuto import errors
from tenuto.errors import ModelFileError, TenutoError
from tenuto.events import Progress, Report
from tenuto.header import Header

_CHECKING = "Checking the model, this once"


def run_trial(
    module: str,
    header: Header,
    request: Mapping[str, object],
    report: Report,
    task: str = _CHECKING,
) -> object:
    """The last verdict of the trial that `module` serves, called with `path` and the request."""
    total_bytes = header.size_bytes
    report(Progress(task, 0, total_bytes))
    outcome, complaints = {}, []
    with subprocess.Popen(
        [sys.executable, "-P", "-m", module, json.dumps({"path": str(header.paths[0]), **request})],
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
        raise getattr(errors, outcome["kind"])(outcome["error"])
    reason = re.sub(r"^\S+:\d+: ", "", complaints[-1]) if complaints else f"exit {child.returncode}"
    raise ModelFileError(
        f"{header.paths[0]} crashes llama.cpp ({reason:.200}). The file may be damaged, or memory "
        "ran out: get it again, or choose another build."
    )


def serve(trial: Callable[..., Iterable[object]]) -> None:
    """The child's side. `trial` yields its verdicts."""
    try:
        for verdict in trial(**json.loads(sys.argv[1])):
            _say(verdict=verdict)
    except TenutoError as error:
        _say(error=str(error), kind=type(error).__name__)


def advance(done_bytes: int) -> None:
    """Moves the parent's progress bar."""
    _say(done_bytes=done_bytes)


def _say(**fields: object) -> None:
    print(json.dumps(fields), flush=True)
