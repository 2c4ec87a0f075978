"""One model in memory: its weights, its KV pool and its vocabulary."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Self

from tenuto.backend.llama import LlamaModel
from tenuto.backend.vocabulary import LlamaVocabulary
from tenuto.backend.weights import Weights
from tenuto.backend.weights_files import WeightsFiles
from tenuto.core.events import Report, ignore
from tenuto.core.model import Model
from tenuto.decoding.grammar import Grammars
from tenuto.decoding.model import DecodingModel
from tenuto.decoding.pace import Pace
from tenuto.formats.header import Header
from tenuto.hardware.numa import Node
from tenuto.memory.planner import Plan
from tenuto.memory.pool import PlannedModel
from tenuto.memory.sizes import has_long_rope, without_experts
from tenuto.store.entry import StoredModel


class SharedWeights:
    """Weights that outlive one KV pool: they are freed when the last `with` block on them ends."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self._users = 0
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        with self._lock:
            self._users += 1
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self.weights.close()


class RunningModel:
    def __init__(
        self,
        stored: StoredModel,
        files: WeightsFiles,
        planned: PlannedModel,
        model: Model,
        vocabulary: LlamaVocabulary,
        shared: SharedWeights | None,
    ) -> None:
        """`shared` is None if the weights do not stay in memory."""
        self.stored, self.files, self.planned, self.shared = stored, files, planned, shared
        self.model, self.vocabulary = model, vocabulary
        self.name, self.header = stored.entry.name, planned.header
        self.decoding = DecodingModel(
            model,
            vocabulary,
            Grammars(vocabulary),
            planned.exact,
            recurrent=bool(planned.state.slot_bytes),
            pace=_pace(planned.header),
            open_head=model.head.open if isinstance(model, LlamaModel) and model.head else None,
        )

    def holds(self, context: int) -> bool:
        """Whether its pool can hold a conversation of that length, and computes it rightly."""
        capacity, long_rope = self.planned.capacity, partial(has_long_rope, self.header)
        return context <= capacity.cells and long_rope(context) == long_rope(capacity.context)


def load_weights(
    planned: PlannedModel, files: WeightsFiles, report: Report = ignore, nodes: Sequence[Node] = ()
) -> Weights:
    """libllama opens the paths for itself, so they must lead to `files` before and after.

    Saving a generation takes the files' hash, so that is found while they still hold these weights.
    Files that are larger than memory would take too long.
    """
    files.check_in_place()
    with ExitStack() as on_failure:
        weights = Weights(planned.header, planned.placement, report, nodes)
        on_failure.callback(weights.close)
        files.check_in_place()
        if files.may_be_overwritten and not planned.placement.mapped:
            files.sha256(report)
        on_failure.pop_all()
    return weights


def open_pool(weights: Weights, planned: PlannedModel, plan: Plan) -> "closing[LlamaModel]":
    threads, cache_type = plan.forecast.threads, plan.options.cache_type
    return closing(LlamaModel(weights, planned.capacity, threads, cache_type, planned.head))


def _pace(header: Header) -> Pace:
    experts = 1 - without_experts(header).size_bytes / header.size_bytes
    count, used = header.get("expert_count"), header.get("expert_used_count")
    known = isinstance(count, int) and isinstance(used, int) and 0 < used <= count
    return Pace(experts, used / count) if known else Pace()
