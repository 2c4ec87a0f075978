"""What a first run finds out about a model's file."""

from dataclasses import asdict, dataclass, fields
from functools import partial

from tenuto import __version__
from tenuto.backend import library
from tenuto.backend.child import run_trial
from tenuto.backend.weights import Placement
from tenuto.core.events import Report
from tenuto.core.memo import remembered
from tenuto.core.options import CacheType
from tenuto.formats.header import Header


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
    request = {"placement": asdict(placement), "threads": threads, "cache_type": cache_type}
    how = [asdict(placement) | {"layout": _kind_of(placement)}, cache_type]
    files = [path.stat() for path in header.paths] + library.code_files()
    question = [[field.name for field in fields(Verdict)], __version__, how]
    trial = partial(run_trial, "tenuto.backend.trial", header, request, report)
    return Verdict(**remembered(question, files, trial))


def _kind_of(placement: Placement) -> object:
    """The code that a layout runs. Its numbers change with the free memory, and decide nothing."""
    if not (layout := placement.layout):
        return None
    whole = layout.layers.count(None)
    return [list(placement.layer_counts), whole > 0, layout.cpu_experts > whole]
