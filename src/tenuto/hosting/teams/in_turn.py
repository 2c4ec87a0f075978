"""A team that does not fit in memory: only the model that is computing is loaded."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing

from tenuto.backend import library
from tenuto.backend.vocabulary import read_vocabulary
from tenuto.backend.weights_files import WeightsFiles
from tenuto.core import compute_lock
from tenuto.core.model import Capacity, Checkpoint, Data, Logits, Model, Span
from tenuto.engine.job import Job
from tenuto.engine.rotation import Rotation
from tenuto.engine.runner import Runner
from tenuto.hosting.running import RunningModel, load_weights, open_pool
from tenuto.memory.planner import Plan
from tenuto.memory.pool import PlannedModel
from tenuto.store.entry import StoredModel


class OneAtATime(Rotation):
    """The first job chooses the model, and the other models give up their memory for it."""

    def choose(self, runners: Collection[Runner], jobs: list[Job]) -> tuple[Runner, list[Job]]:
        return super().choose([r for r in runners if r.model is jobs[0].need.model], jobs)

    def make_way(self, chosen: Runner, runners: Collection[Runner]) -> None:
        for runner in runners:
            if runner is not chosen:
                runner.vacate()

    def rivals(self, chosen: Runner, jobs: list[Job]) -> list[Job]:
        return jobs


def loaded_in_turn(
    stored: StoredModel, files: WeightsFiles, planned: PlannedModel, plan: Plan, owned: ExitStack
) -> RunningModel:
    """Only its tokenizer stays in memory."""

    def load(held: ExitStack) -> Model:
        weights = held.enter_context(closing(load_weights(planned, files)))
        return held.enter_context(open_pool(weights, planned, plan))

    model = _OnDemandModel(planned.capacity, load)
    owned.callback(model.shrink)
    vocabulary = owned.enter_context(read_vocabulary(planned.header))
    return RunningModel(stored, files, planned, model, vocabulary, shared=None)


class _OnDemandModel:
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

    def fallback(self, slot: int, length: int) -> Checkpoint:
        return self._loaded.fallback(slot, length)

    def fork(self, source: int, target: int) -> None:
        self._loaded.fork(source, target)

    def export(self, slot: int) -> Data:
        return self._loaded.export(slot)

    def adopt(self, slot: int, data: Data) -> int:
        return self._loaded.adopt(slot, data)

    def export_piece(self, slot: int, start: int, stop: int) -> Data:
        return self._loaded.export_piece(slot, start, stop)

    def append_piece(self, slot: int, data: Data) -> int:
        return self._loaded.append_piece(slot, data)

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
