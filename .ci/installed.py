"""Checks the Tenuto that is installed for this Python, away from the checkout, as a new user."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

TENUTO = Path(sysconfig.get_path("scripts"), "tenuto")
RUN = ["run", "smollm2:135m", "What is the capital of France?", "--temperature=0", "--json"]
ON_OUR_KERNELS = ["--local", "--device=cpu", "--kernels=exact"]

with tempfile.TemporaryDirectory() as folder:
    environment = {"TENUTO_HOME": folder, **os.environ}
    output = subprocess.check_output([TENUTO, *RUN, *ON_OUR_KERNELS], cwd=folder, env=environment)

answer = json.loads(output)
print(f"{answer['text']!r}, exact: {answer['exact']}")
if "Paris" not in answer["text"]:
    sys.exit("The answer is wrong.")
if not answer["exact"]:
    sys.exit("Tenuto's kernels did not run.")
