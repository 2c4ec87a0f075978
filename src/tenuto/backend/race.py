"""Where nobody has timed our kernels against llama.cpp's, a model's first load does."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tenuto import __version__, _native
from tenuto.backend import kernels, library
from tenuto.backend.child import run_trial
from tenuto.errors import LimitError, ModelFileError, StorageError, UnsupportedModelError
from tenuto.events import Report
from tenuto.hardware.activity import Activity, Counters, read_counters
from tenuto.hardware.cpu import allowed_cpus, processor_name
from tenuto.header import Header
from tenuto.memo import recalled, remembered
from tenuto.turns import turn

CLEARLY = 1.25  # times as fast: beyond the noise, and worth giving up exact results for
READ_PER_WRITTEN = 4  # tokens, in a typical request

_LEAST_BYTES = 50 * 10**6  # a smaller model is quick on either, and its times are mostly noise
_GLANCE_SECONDS = 0.1
_TRIES = 3  # a machine that disturbs every race must not pay for one at every load
_SPOILED: list[object] = []  # the laps of a race that was disturbed, or crashed
_TASK = "Timing Tenuto's kernels against llama.cpp's, this once"


class Lap(NamedTuple):
    """Seconds for one token."""

    reading: float
    writing: float

    @property
    def request(self) -> float:
        return READ_PER_WRITTEN * self.reading + self.writing


@dataclass(frozen=True, slots=True)
class Race:
    """How many times as fast as ours llama.cpp's kernels were."""

    reading: float
    writing: float
    overall: float

    @property
    def stock_won(self) -> bool:
        return self.overall >= CLEARLY

    @property
    def summary(self) -> str:
        return (
            f"llama.cpp's kernels read prompts {self.reading:.1f} times and write "
            f"{self.writing:.1f} times as fast as Tenuto's with this model on this processor."
        )

    @property
    def consequence(self) -> str:
        """If stock won."""
        return (
            f"{self.summary} So they are used: an answer may then change with batching or a pause, "
            "speculation is off by default, and fewer conversations fit in memory. "
            "--kernels exact keeps Tenuto's."
        )


def judge(ours: Sequence[Lap], stock: Sequence[Lap]) -> Race:
    """The laps were run in pairs. A disturbance can only slow one, so each side's best counts. But
    one lucky lap must not win, so stock is no further ahead than in the median pair."""
    our_best, stock_best = (Lap(*map(min, zip(*laps, strict=True))) for laps in (ours, stock))
    usual = median(our.request / their.request for our, their in zip(ours, stock, strict=True))
    return Race(
        our_best.reading / stock_best.reading,
        our_best.writing / stock_best.writing,
        min(usual, our_best.request / stock_best.request),
    )


def is_open(header: Header) -> bool:
    """Whether nobody knows which kernels are faster for this model, and it matters."""
    if kernels.is_chosen() or header.size_bytes < _LEAST_BYTES or kernels.attach():
        return False
    instruction_set = kernels.instruction_set()
    return not (instruction_set in kernels.TIMED and kernels.suit(header, instruction_set))


def is_disturbed(activity: Activity, spare_cpus: int) -> bool:
    """Threads that lose their processors wait for each other many times as long as they work."""
    taken = max(0, activity.others_cores - spare_cpus) + activity.stolen_cores
    return taken > 0.5 or activity.throttled_share > 0.5


def run(header: Header, threads: int, report: Report) -> Race | None:
    """None if it cannot be run now, or has been spoiled too often."""
    if not (subject := _next_subject(header, threads)):
        return None
    try:
        return _judged(remembered(*subject, partial(_laps, header, threads, report)))
    except (LimitError, OSError, StorageError):
        return None


def recall(header: Header, threads: int) -> Race | None:
    """What `run` has found, if it has."""
    subject = _next_subject(header, threads)
    return _judged(recalled(*subject)) if subject else None


def _next_subject(header: Header, threads: int) -> tuple[object, list[os.stat_result]] | None:
    """The memo of the first try that was not spoiled."""
    question = ["race", __version__, processor_name(), kernels.instruction_set(), threads]
    files = [path.stat() for path in (*header.paths, Path(_native.__file__), library.PATH)]
    subjects = (([*question, number], files) for number in range(_TRIES))
    return next((subject for subject in subjects if recalled(*subject) != _SPOILED), None)


def _laps(header: Header, threads: int, report: Report) -> object:
    """This process's other models wait meanwhile, or it would be their threads that are timed."""
    with TemporaryDirectory(prefix="tenuto-") as folder, turn(library.release_threads):
        request = {
            "folder": folder,
            "instruction_set": kernels.instruction_set(),
            "threads": threads,
        }
        before = read_counters()
        time.sleep(_GLANCE_SECONDS)
        if _is_busy(before, threads):
            raise LimitError("Other programs keep the processor too busy for a race.")
        try:
            laps = run_trial("tenuto.backend.laps", header, request, report, _TASK)
        except (ModelFileError, UnsupportedModelError):  # not every architecture can lose layers
            return _SPOILED
        return _SPOILED if _is_busy(before, threads) else laps


def _is_busy(since: Counters, threads: int) -> bool:
    return is_disturbed(read_counters().since(since), max(0, len(allowed_cpus()) - threads))


def _judged(laps: list[list[list[float]]] | None) -> Race | None:
    return judge(*([Lap(*lap) for lap in side] for side in laps)) if laps else None
