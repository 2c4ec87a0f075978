"""Where nobody has timed our kernels against llama.cpp's, a model's first load does."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tenuto import __version__
from tenuto.backend import kernels, library
from tenuto.backend.child import run_trial
from tenuto.core import compute_lock, memo
from tenuto.core.errors import (
    EngineError,
    LimitError,
    MemoryLimitError,
    ModelFileError,
    TenutoError,
    UnsupportedModelError,
)
from tenuto.core.events import Report
from tenuto.formats.header import Header
from tenuto.hardware.activity import Activity, Counters, read_counters
from tenuto.hardware.cpu import allowed_cpus, processor_name

CLEARLY = 1.25  # times as fast: beyond the noise, and worth giving up exact results for
READ_PER_WRITTEN = 4  # tokens, in a typical request

_LEAST_BYTES = 50 * 10**6  # a smaller model is quick on either, and its times are mostly noise
_GLANCE_SECONDS = 0.1
_TRIES = 3  # in a week: a machine that disturbs every race must not pay for one at every load
_WEEK_SECONDS = 7 * 24 * 3600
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
    """None if it cannot be run now. Only its laps, or that the model fails in it, are for good."""
    try:
        return _judged(
            memo.remembered(*_subject(header, threads), partial(_try, header, threads, report))
        )
    except (TenutoError, OSError):
        return None


def recall(header: Header, threads: int) -> Race | None:
    """What `run` has found, if it has."""
    return _judged(memo.recall(*_subject(header, threads)))


def _subject(header: Header, threads: int) -> tuple[object, list[os.stat_result]]:
    question = ["race", __version__, processor_name(), kernels.instruction_set(), threads]
    return question, [path.stat() for path in header.paths] + library.code_files()


def _try(header: Header, threads: int, report: Report) -> object:
    """The laps of each side, or none. Raises if they would say more about the machine's load."""
    question, files = _subject(header, threads)
    tries = ([question, "disturbed", time.time() // _WEEK_SECONDS, n] for n in range(_TRIES))
    if not (this_try := next((one for one in tries if not memo.recall(one, files)), None)):
        raise LimitError("This week's races have all been disturbed.")
    _give_way()
    before = read_counters()
    time.sleep(_GLANCE_SECONDS)
    if _is_busy(before, threads):
        raise LimitError("Other programs keep the processor too busy for a race.")
    with suppress(EngineError, MemoryLimitError):  # its process was killed, or hung
        if not (laps := _laps(header, threads, report)) or not _is_busy(before, threads):
            return laps
    memo.remember(this_try, files, True)
    raise LimitError("The race was disturbed.")


def _laps(header: Header, threads: int, report: Report) -> object:
    with TemporaryDirectory(prefix="tenuto-") as folder:
        request = {
            "folder": folder,
            "instruction_set": kernels.instruction_set(),
            "threads": threads,
        }
        try:
            return run_trial("tenuto.backend.race_child", header, request, report, _TASK, _give_way)
        except (ModelFileError, UnsupportedModelError):  # not every architecture can lose layers
            return []


def _give_way() -> None:
    """This process's other models do not wait for a race, and their threads would be timed too."""
    if compute_lock.is_held():
        raise LimitError("Another model is computing.")


def _is_busy(since: Counters, threads: int) -> bool:
    return is_disturbed(read_counters().since(since), max(0, len(allowed_cpus()) - threads))


def _judged(laps: list[list[list[float]]] | None) -> Race | None:
    return judge(*([Lap(*lap) for lap in side] for side in laps)) if laps else None
