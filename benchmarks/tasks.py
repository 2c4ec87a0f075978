"""Public problems as prompts, and the marking of their answers."""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

CALIBRATION = 200  # GSM8K's first problems, on which nothing is reported
MAX_TOKENS = 320

_NUMBER = re.compile(r"\d[\d,]*(?:\.\d+)?")
_CODE = re.compile(r"```(?:python)?\n(.*?)(?:```|\Z)", re.DOTALL)
_LIMITED = (
    "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30)); "
    "resource.setrlimit(resource.RLIMIT_CPU, (3, 3)); exec(sys.stdin.read(), {})"
)


@dataclass(frozen=True)
class Problem:
    name: str
    prompt: str
    is_right: Callable[[str], bool]
    stop: tuple[str, ...] = ()
    examples: tuple[dict, ...] = ()

    @property
    def messages(self) -> list[dict]:
        return [*self.examples, {"role": "user", "content": self.prompt}]


def records(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def gsm8k(path: Path, shots: int = 0) -> list[Problem]:
    """After the first `shots` with their solutions. An answer is right if its last number is."""
    examples = tuple(
        {"role": role, "content": re.sub("<<.*?>>", "", record[key])}
        for record in records(path)[:shots]
        for role, key in (("user", "question"), ("assistant", "answer"))
    )
    return [
        Problem(f"gsm8k/{n}", one["question"], partial(_ends_like, one["answer"]), (), examples)
        for n, one in enumerate(records(path))
    ]


def humaneval(path: Path) -> list[Problem]:
    """An answer ends with its first block of code, which marking runs: use a throwaway machine."""
    return [
        Problem(
            record["task_id"],
            f"Complete this Python function.\n\n```python\n{record['prompt'].strip()}\n```",
            partial(_passes, record),
            stop=("\n```\n",),
        )
        for record in records(path)
    ]


def _ends_like(solution: str, answer: str) -> bool:
    wanted, given = (_NUMBER.findall(text) for text in (solution, answer))
    return bool(given) and float(given[-1].replace(",", "")) == float(wanted[-1].replace(",", ""))


def _passes(record: dict, answer: str) -> bool:
    code = block[1] if (block := _CODE.search(answer)) else answer
    program = f"{record['prompt']}\n{code}\n{record['test']}\ncheck({record['entry_point']})"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-I", "-c", _LIMITED]
        try:
            run = subprocess.run(
                command, input=program.encode(), cwd=folder, capture_output=True, timeout=30
            )
        except subprocess.TimeoutExpired:
            return False
    return run.returncode == 0
