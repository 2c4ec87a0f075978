"""One of a host's models."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Self

from tenuto.backend import library
from tenuto.backend.llama import LlamaModel
from tenuto.backend.vocabulary import LlamaVocabulary, read_vocabulary
from tenuto.backend.weights import Weights
from tenuto.backend.weights_files import WeightsFiles
from tenuto.core import compute_lock
from tenuto.core.events import Report, ignore
from tenuto.core.model import Capacity, Checkpoint, Data, Logits, Model, Span
from tenuto.core.options import CacheType
from tenuto.decoding.grammar import Grammars
from tenuto.decoding.model import DecodingModel
from tenuto.decoding.pace import Pace
from tenuto.formats.header import Header
from tenuto.hosting.fingerprint import fingerprint_of
from tenuto.hosting.seating import Seat
from tenuto.memory.planner import has_long_rope, without_experts


class RunningModel:
    def __init__(
        self, seat: Seat, model: Model, vocabulary: LlamaVocabulary, files: WeightsFiles
    ) -> None:
        self.seat, self.model, self.vocabulary, self.files = seat, model, vocabulary, files
        self._fingerprint = ""
        plan = seat.plan
        self.writer = DecodingModel(
            model,
            vocabulary,
            Grammars(vocabulary),
            plan.exact,
            plan.rewinds,
            pace=_pace(seat.header),
        )

    @classmethod
    def resident(
        cls, seat: Seat, files: WeightsFiles, weights: Weights, cache: CacheType, owned: ExitStack
    ) -> Self:
        return cls(seat, _pool(seat, weights, cache, owned), weights.vocabulary, files)

    @classmethod
    def in_turn(cls, seat: Seat, files: WeightsFiles, cache: CacheType, owned: ExitStack) -> Self:
        """Only its tokenizer stays in memory."""

        def load(held: ExitStack) -> Model:
            return _pool(seat, held.enter_context(closing(load_weights(seat, files))), cache, held)

        model = _Intermittent(seat.plan.capacity, load)
        owned.callback(model.shrink)
        return cls(seat, model, owned.enter_context(read_vocabulary(seat.header.paths[0])), files)

    @property
    def name(self) -> str:
        return self.seat.part.entry.name

    def holds(self, context: int) -> bool:
        """Whether its pool can hold a conversation of that length, and computes it rightly."""
        capacity, long_rope = self.seat.plan.capacity, partial(has_long_rope, self.seat.header)
        return context <= capacity.cells and long_rope(context) == long_rope(capacity.context)

    @property
    def fingerprint(self) -> str:
        self._fingerprint = self._fingerprint or fingerprint_of(self.vocabulary)
        return self._fingerprint


def load_weights(seat: Seat, files: WeightsFiles, report: Report = ignore) -> Weights:
    """libllama opens the paths for itself, so they must lead to `files` before and after.

    Saving a generation takes the files' hash, so that is found while they still hold these weights.
    Files that are larger than memory would take too long.
    """
    files.check_in_place()
    with ExitStack() as on_failure:
        weights = on_failure.enter_context(
            closing(Weights(seat.header, seat.plan.placement, report))
        )
        files.check_in_place()
        if files.may_be_overwritten and not seat.plan.placement.mapped:
            files.sha256(report)
        on_failure.pop_all()
    return weights


def _pace(header: Header) -> Pace:
    experts = 1 - without_experts(header).size_bytes / header.size_bytes
    count, used = header.get("expert_count"), header.get("expert_used_count")
    known = isinstance(count, int) and isinstance(used, int) and 0 < used <= count
    return Pace(experts, used / count) if known else Pace()


def _pool(seat: Seat, weights: Weights, cache: CacheType, owned: ExitStack) -> Model:
    plan = seat.plan
    return owned.enter_context(closing(LlamaModel(weights, plan.capacity, plan.threads, cache)))


class _Intermittent:
    """A model that is in memory only while it has cells: giving back its pool unloads it."""

    def __init__(self, capacity: Capacity, load: Callable[[ExitStack], Model]) -> None:
        self.capacity = capacity
        self._load, self._owned = load, ExitStack()
        self._model: Model | None = None

    def forward(self, spans: Sequence[Span]) -> list[Logits]:
        return self._loaded.forward(spans)

    def can_rewind(self, slot: int, length: int) -> bool:
        return self._model is not None and self._model.can_rewind(slot, length)

    def rewind(self, slot: int, length: int, checkpoint: Checkpoint | None = None) -> int:
        return self._model.rewind(slot, length, checkpoint) if self._model else 0

    def checkpoint(self, slot: int) -> Data:
        return self._loaded.checkpoint(slot)

    def fork(self, source: int, target: int) -> None:
        self._loaded.fork(source, target)

    def export(self, slot: int) -> Data:
        return self._loaded.export(slot)

    def adopt(self, slot: int, data: Data) -> int:
        return self._loaded.adopt(slot, data)

    def rest(self) -> None:
        if self._model:
            self._model.rest()

    def shrink(self) -> None:
        self._model = None
        self._owned.close()

    @property
    def _loaded(self) -> Model:
        if self._model is None:
            self._owned.close()  # what a failed load has left
            with compute_lock.released(library.release_threads):
                self._model = self._load(self._owned)
        return self._model
