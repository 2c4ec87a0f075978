"""A model in memory, wired to an engine on a thread of its own."""

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tenuto import __version__
from tenuto.core.errors import MemoryLimitError
from tenuto.core.events import Report, ignore
from tenuto.core.options import LoadOptions
from tenuto.engine.engine import Engine
from tenuto.engine.saving.origin import Origin
from tenuto.engine.thread import EngineThread
from tenuto.hosting.images import ImageEncoder
from tenuto.hosting.partners import Partners
from tenuto.hosting.prompts import arithmetic_of, prompt_cache_for
from tenuto.hosting.running import RunningModel
from tenuto.memory.encoder import projector_file
from tenuto.memory.planner import Plan
from tenuto.memory.sizes import trained_context
from tenuto.store.entry import StoredModel

if TYPE_CHECKING:
    from tenuto.hosting.embedder import Embedder
    from tenuto.store.entry import FileKey


class Host:
    """It is closed by `close`, or when nothing refers to it any more.

    Use its models and their vocabularies inside `borrow()`.
    """

    def __init__(
        self, plan: Plan, main: RunningModel, engine: Engine, owned: ExitStack, partners: Partners
    ) -> None:
        """Starts the engine, and takes over all that `owned` holds."""
        self.plan, self.main, self.engine = plan, main, engine
        self.entry, self.header, self.vocabulary = main.stored.entry, plan.header, main.vocabulary
        self.threads = plan.forecast.threads
        self.lock = threading.Lock()  # held while it is added to, or reopened
        self.successor: Callable[[], Host | None] = lambda: None

        # `teams.members` adds to these. Any thread may look, so `models` is replaced, not changed.
        self.partners = partners
        self.models: dict[FileKey, RunningModel] = {main.stored.key: main}
        self.auto_drafter: RunningModel | None = None
        self.embedder: Embedder | None = None
        self._encoders: dict[Path, ImageEncoder] = {}
        self._encoder_lock = threading.Lock()

        engine.add(main.model, main.decoding.pace, prompt_cache_for(main, plan.options))
        self.owned = owned.pop_all()  # closed once the engine has stopped
        thread = EngineThread(engine, self.owned)
        self.borrow = thread.borrow
        self.close: Callable[[], object] = weakref.finalize(self, thread.end)

    @property
    def options(self) -> LoadOptions:
        """Those that give the same context and kernels again."""
        plan = self.plan
        return replace(plan.main.with_its_kernels(plan.options), context=plan.context)

    @property
    def partner_models(self) -> list[RunningModel]:
        return [model for model in self.models.values() if model is not self.main]

    @property
    def writers(self) -> list[RunningModel]:
        """The models that may decide the text, the main one first."""
        return [self.main, *(self.models[writer.key] for writer in self.partners.writers)]

    @property
    def memory_bytes(self) -> int:
        """Once its pools are full."""
        return self.plan.reserved_bytes

    @property
    def is_dead(self) -> bool:
        """It has been closed, has lost a worker, or computes from a file that was overwritten."""
        failed = any(m.shared.weights.failure for m in self.models.values() if m.shared)
        return self.engine.closed or failed or bool(self.embedder and self.embedder.is_dead)

    @property
    def has_read_images(self) -> bool:
        return bool(self._encoders)

    def holds(self, context: int) -> bool:
        """Whether all its writers can go on with a conversation of that length."""
        others = (w.holds(trained_context(w.header, context)) for w in self.writers[1:])
        return self.main.holds(context) and all(others)

    def has(self, partners: Partners) -> bool:
        """A drafter for which there was no room counts, or it would be tried again and again."""
        return not self.missing(partners) and bool(self.embedder or not partners.embedder)

    def missing(self, partners: Partners) -> list[StoredModel]:
        tried = {drafter.key for drafter in self.partners.drafters}
        drafters = (d for d in partners.drafters if d.key not in tried and d.is_current)
        return [
            stored for stored in (*partners.writers, *drafters) if stored.key not in self.models
        ]

    def image_encoder(self, projector: Path, report: Report = ignore) -> ImageEncoder:
        """It is loaded for the first image, so that text alone costs neither time nor memory."""
        was_refused = (
            projector_file(self.entry.projector, self.header) and not self.plan.main.encoder_bytes
        )
        if was_refused or not self.main.shared:
            raise MemoryLimitError(
                "Memory is too short for this model to read images. Choose a smaller --context, "
                "or raise --memory-limit."
            )
        with self._encoder_lock, self.borrow():
            if projector not in self._encoders:
                weights = self.main.shared.weights
                step_tokens = self.main.model.capacity.step_tokens
                encoder = ImageEncoder(projector, weights, self.threads, step_tokens, report)
                self.owned.callback(encoder.close)
                self._encoders[projector] = encoder
            return self._encoders[projector]

    def origin(self) -> Origin:
        """What a saved generation records of its model. Reads all the weights, the first time."""
        self.engine.owner.check()
        context, placement = self.plan.context, self.plan.main.placement
        build = f"tenuto {__version__}, {arithmetic_of(self.main)}"
        name, path, sha256 = self.entry.name, str(self.entry.path), self.main.files.sha256()
        cache_type = self.plan.options.cache_type
        return Origin(name, path, sha256, context, placement.kernels, cache_type, build, {})
