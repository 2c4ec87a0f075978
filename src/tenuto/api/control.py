"""What a caller can do to one generation, from any thread."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from tenuto.core.errors import TenutoError
from tenuto.core.events import GenerationState
from tenuto.core.files import StrPath
from tenuto.core.model import State
from tenuto.core.sequence import Sequence
from tenuto.engine.engine import Engine
from tenuto.engine.generation import Generation
from tenuto.engine.job import Job, Pause
from tenuto.engine.saving.file import write_saved
from tenuto.engine.saving.origin import Origin
from tenuto.engine.saving.paused_store import PausedFile
from tenuto.hosting.decoders import DecoderBuilder
from tenuto.hosting.host import Host
from tenuto.hosting.loading import reopened


class Control:
    id: str | None = None  # only a server gives one

    def __init__(
        self,
        host: Host,
        builder: DecoderBuilder,
        sequence: Sequence,
        generation: Generation,
        state: State | None = None,
        path: Path | None = None,
        *,
        held: bool = False,
    ) -> None:
        """If `held`, nothing is computed until a phrase is asked for."""
        self.generation = generation
        self._decoder_on = partial(builder.decoder_on, sequence)
        self.prompt = sequence.prompt
        self._host = host  # which stays loaded for as long as this refers to it, or until closed
        self._origin_on = partial(_origin, builder, sequence)
        origin = partial(self._origin_on, host)
        self._file = PausedFile(origin, host.engine.limits, generation.emit, path)
        self._job = Job(sequence, self._decoder_on(host), generation, self._file, state)
        self._moving = threading.Lock()
        if held:
            self._job.pause(Pause.PHRASE)
        host.engine.submit(self._job)

    @property
    def state(self) -> GenerationState:
        if final := self.generation.final_state:
            return final
        if self._job.pauses - {Pause.LOADING}:
            return "paused"
        return "running" if self._job.running else "queued"

    def pause(self, reason: Pause) -> "Future[None]":
        """Done when nothing is being computed for this generation any more."""
        engine = self._host.engine
        return engine.call(partial(engine.pause, self._job, reason))

    def release(self) -> Path | None:
        """Moves a paused generation to disk, and returns its file. None if it has ended."""
        engine, self._file.wanted = self._host.engine, True
        engine.call(partial(engine.swap_out, self._job, lasting=True)).result()
        if self.generation.finished:
            return None
        self._file.wait()
        return self._file.path

    def keep(self, *, last_chance: bool = False) -> Path:
        """Like `release`, but one that has just ended is saved too, for a reader who is behind.

        With `last_chance` it cannot stay in memory, so it is saved however many files there are.
        """
        if last_chance:
            self._file.max_files = math.inf
        if not self.release():
            self._file.put(self._job.sequence.copy(), None)
            self._file.wait()
        return self._file.path

    def prepare_to_save(self) -> None:
        """Does now what makes the first save from a model slow: hashing its weights."""
        with suppress(TenutoError):  # the save will say so
            self._file.origin()

    def lift(self, *reasons: Pause) -> "Future[bool]":
        engine = self._host.engine
        return engine.call(partial(engine.resume, self._job, frozenset(reasons)))

    def write_phrase(self, read: int, ends: Callable[[str], object]) -> None:
        engine = self._host.engine
        engine.post(partial(engine.write_phrase, self._job, read, ends))

    def resume(self) -> None:
        """If the generation has outlived its model, it moves to a new copy of that."""
        with self._moving:
            while not self.lift(Pause.USER, Pause.PHRASE, Pause.READER).result():
                with reopened(self._host) as host:
                    decoder = self._decoder_on(host)
                    self._file.origin().check_weights(self._origin_on(host))
                self._job.move(decoder)
                self._file.origin = partial(self._origin_on, host)
                host.engine.submit(self._job)
                self._host = host

    def save(self, path: StrPath) -> None:
        engine, job = self._host.engine, self._job
        sequence, state = engine.call(partial(engine.snapshot, job)).result()
        if job.swapped_out and not job.finished:
            state = state or self._file.read_state()
        write_saved(path, self._file.origin(), sequence, state)

    def record(self) -> tuple[Origin, Sequence]:
        """What `save` writes, without the KV state."""
        return self._file.origin(), self._host.engine.call(self._job.sequence.copy).result()

    def cancel(self) -> None:
        self._post(Engine.cancel)

    def abandon(self) -> None:
        self._post(Engine.abandon)

    def _post(self, command: Callable[[Engine, Job], None]) -> None:
        engine = self._host.engine
        engine.post(partial(command, engine, self._job))


def _origin(builder: DecoderBuilder, sequence: Sequence, host: Host) -> Origin:
    """A conversation may have been given a longer context than its host's usual one."""
    origin = builder.origin_on(host)
    return replace(origin, context=max(origin.context, len(sequence.prompt) + sequence.max_tokens))
