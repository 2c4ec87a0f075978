"""One request for text, from the wait for a model to the last chunk. It outlives its connections.

The engine owns a pause: `Job.pauses` says whether a generation is computed. The server passes
commands on to each `Control`, and keeps only what no engine can know:

- Where the request is. It waits for a model (it has a task), is in an engine (it also has a
  lease), or lies on disk without a model (it has neither, and a resume starts both anew).
- Whether delivery is held back. An engine may be a step ahead of a pause, or have finished, and
  what it wrote stays out of the transcript until the client resumes.
"""

import asyncio
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

from tenuto.api.control import Control
from tenuto.core.errors import LimitError, TenutoError
from tenuto.core.events import Done, Event, Failed, GenerationState, Preview, Text
from tenuto.engine.job import Pause
from tenuto.engine.saving import paused_store
from tenuto.server.errors import HttpError, expected, request_id
from tenuto.server.leases import Begin, Lease
from tenuto.server.requests import paused
from tenuto.server.requests.chunks import Chunker
from tenuto.server.requests.transcript import NATIVE_FORMAT, Entry, RequestSpec, Transcript
from tenuto.server.residents import Residents
from tenuto.server.waiting import in_daemon, uninterrupted

# A hang-up and the resume after it come on two connections, and may be noticed in either order.
LATE_HANG_UP_SECONDS = 2.0

_EVENTS_AT_ONCE = 256
_T = TypeVar("_T")


class TrackedRequest:
    def __init__(
        self,
        residents: Residents,
        working: Callable[["TrackedRequest", bool], None],
        spec: RequestSpec,
        entries: Iterable[Entry] = (),
        files: Mapping[int, Path] | None = None,
    ) -> None:
        """`working` is called when its task starts or ends. One from disk brings the last two."""
        self.spec = spec
        self.transcript = Transcript(spec.choices, entries)
        self.files = files or {}  # its saved generations, by choice, which stay until its end
        self.lease: Lease | None = None  # while an engine has its generations
        self.controls: dict[int, Control] = {}  # of those generations, by choice
        self.saveable: Control | None = None  # its first, kept past its end for `Reply.save`
        self.request_id = request_id.get()  # for the log: the request that began it, or found it
        self.model_name: str | None = None  # as the store has it
        self.outlives_client = True  # while it is paused
        self._residents, self._working = residents, working
        self._task: asyncio.Task[None] | None = None
        self._delivering = asyncio.Event()  # while it is clear, the transcript does not grow
        self._commanding = asyncio.Lock()  # never held while waiting for a model
        self._refusal: TenutoError | None = None  # why its latest start failed
        self._claim = ExitStack()  # keeps other servers off its files while it has a task
        self._readers = 0
        self._resumed_at = -math.inf
        self._deleting: list[asyncio.Future[None]] = []
        self._cancelled = False
        self._shutting_down = False

    @property
    def state(self) -> GenerationState:
        """As its client sees it, which may be behind the engine."""
        if final := self.transcript.final_state:
            return final
        if not self._delivering.is_set():
            return "paused"
        controls = self.controls.values()
        return "queued" if all(control.state == "queued" for control in controls) else "running"

    @property
    def on_disk(self) -> bool:
        return self._task is None and not self.transcript.ended

    @property
    def has_readers(self) -> bool:
        return self._readers > 0

    @contextmanager
    def reading(self) -> Iterator[None]:
        """For one connection. When the last one closes, the request is cancelled, unless it is
        paused, or may still have been when that client hung up."""
        attached_at = monotonic()
        self._readers += 1
        try:
            yield
        finally:
            self._readers -= 1
            may_be_late = self._resumed_at >= max(attached_at, monotonic() - LATE_HANG_UP_SECONDS)
            is_running = self._delivering.is_set() and not may_be_late
            if not self._readers and (
                is_running or not (self.outlives_client or self.transcript.ended)
            ):
                self.cancel()

    def start(self, begin: Begin, keep_alive: float | None) -> None:
        self._refusal = None
        self._delivering.set()
        self._task = asyncio.create_task(self._run(begin, keep_alive))
        self._task.add_done_callback(lambda _: self._stopped())
        self._working(self, True)

    async def started(self) -> None:
        """Waits until an engine has it, and raises if it was refused."""
        await self._wait_for_model()
        if self._refusal:
            raise self._refusal

    async def pause(self) -> None:
        """Returns once nothing is being computed for it."""
        async with self._commanding:
            await self._pause(Pause.USER)

    async def release(self, *, shutting_down: bool = False) -> None:
        """Pauses it on disk, and lets go of its model."""
        self._shutting_down |= shutting_down
        await self.pause()
        await self._wait_for_model()
        await uninterrupted(self._move_to_disk())

    async def resume(self, pause_after_chunk: bool | None = None) -> None:
        async with self._commanding:
            if self._shutting_down:
                raise LimitError("The server is shutting down. Resume this when it is back.")
            if pause_after_chunk is not None:
                self.spec = replace(self.spec, pause_after_chunk=pause_after_chunk)
            if not self._delivering.is_set():
                self._resumed_at = monotonic()
            if not self.on_disk:
                return self._resume()
            self._claim.enter_context(paused.claimed(self.spec.id))
            self.start(partial(paused.restore, self.files), None)
        return await self.started()

    def cancel(self) -> None:
        if self.on_disk:
            with paused.claimed(self.spec.id):
                self.transcript.cancel()
                self._delete_files()
                return self._stopped()
        self._cancelled = True
        if not self.lease:
            self.transcript.cancel()
            return self._stop()
        for control in self.controls.values():
            control.cancel()
        return self._resume()  # to deliver the engine's final event

    async def ended(self) -> None:
        """Waits for its end, and for the deletion of its files if that has begun."""
        while not self.transcript.ended:
            await self.transcript.changed.wait()
        await asyncio.gather(*self._deleting)

    def check_on_disk(self) -> None:
        """Fails it if it was waiting on disk, and is no longer there."""
        if self.on_disk and not all(path.exists() for path in self.files.values()):
            self.fail(HttpError(404, paused.GONE))

    def fail(self, error: TenutoError) -> None:
        """Its readers get the error, and what it has on disk stays."""
        self._refusal = None if self.lease or self.files else error
        self.transcript.fail(error)
        self._stop()

    # Its task: lease a model, submit the generations, and relay their events to the transcript.

    async def _run(self, begin: Begin, keep_alive: float | None) -> None:
        spec, began = self.spec, monotonic()
        try:
            with await self._residents.lease_by_name(
                spec.model, spec.team, keep_alive, spec.context
            ) as lease:
                self.transcript.load_seconds += monotonic() - began
                choices, held = self.transcript.open_choices, spec.pause_after_chunk
                replies = await lease.start(begin, choices, held=held)  # dropping one abandons it
                self.lease, self.controls = lease, {n: r.control for n, r in replies.items()}
                self.spec = replace(self.spec, context=lease.context)
                self.model_name = lease.entry.name
                await self._relay_all(held=held)
        except Exception as error:
            failure = expected(error)
            if not self.lease:
                self._refusal = failure
            if self.lease or not self.files:  # a refused resume leaves it paused on disk
                self.transcript.fail(failure)

    async def _relay_all(self, *, held: bool) -> None:
        controls = self.controls
        self.transcript.prompts |= {n: control.prompt for n, control in controls.items()}
        if self.spec.reply_format == NATIVE_FORMAT:
            self.saveable = controls.get(0)
        if not self._delivering.is_set():  # it was paused while it waited for its model
            for control in controls.values():
                control.pause(Pause.USER)
            self._hold_back()
        elif held:  # a resume may have turned `pause_after_chunk` off meanwhile
            self._resume()
        self.transcript.changed.send()
        # A cancelled TaskGroup leaves a cycle, which would keep the host until a full collection.
        relays = [asyncio.create_task(self._relay(n, control)) for n, control in controls.items()]
        try:
            await asyncio.gather(*relays)
        finally:
            for relay, control in zip(relays, controls.values(), strict=True):
                relay.cancel()
                control.abandon()  # which cancels it, unless it is saved on disk

    async def _relay(self, choice: int, control: Control) -> None:
        """A restored generation repeats its text from the start, and that much is passed over."""
        chunker = Chunker(self.spec.chunking, previewing="preview" in self.spec.details)
        generation = control.generation
        repeats, read, ended = len(list(self.transcript.chunks(choice))), 0, False
        while not ended:
            await self._delivering.wait()
            if self.spec.pause_after_chunk and not generation.has(read):
                control.write_phrase(read, chunker.end_detector())
            event = await generation.wait_async(read)
            assert event
            read, ended = read + 1, isinstance(event, Done | Failed)
            if read % _EVENTS_AT_ONCE == 0:
                await asyncio.sleep(0)  # a restored one has thousands ready, and others wait
            for chunk in chunker.feed(event):
                if isinstance(chunk, Text) and (repeats := repeats - 1) >= 0:
                    continue
                if isinstance(chunk, Preview) and repeats > 0:
                    continue
                await self._delivering.wait()
                if isinstance(chunk, Text) and chunk.text and not ended:
                    async with self._commanding:
                        if self.spec.pause_after_chunk:  # the engine has usually stopped there
                            await self._pause(Pause.PHRASE)
                self._record(choice, chunk)
        self.transcript.count_thinking(choice, generation.since(0))
        if self.transcript.error:
            self._stop()

    def _record(self, choice: int, chunk: Event) -> None:
        """Phrases are for speech, so none follows a cancel, even if the model had written it."""
        if self._cancelled and self.spec.chunking != "token":
            if isinstance(chunk, Text | Preview):
                return
            if isinstance(chunk, Done):
                chunk = Done(replace(chunk.result, finish_reason="cancelled"))
        self.transcript.add(choice, chunk)

    async def _wait_for_model(self) -> None:
        while self._task and not self.lease:
            await self.transcript.changed.wait()

    async def _unless_stopped(self, work: "asyncio.Future[_T]") -> _T | None:
        """An engine that hangs never answers, but the watchdog then ends the task."""
        if self._task:
            either: list[asyncio.Future[Any]] = [work, self._task]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return work.result() if work.done() and self._task else None

    def _stop(self) -> None:
        if self._task:
            self._task.cancel()
        else:
            self._stopped()

    def _stopped(self) -> None:
        if self.lease:
            self.lease.withdraw_offer()
        self._delivering.clear()
        self._task, self.lease, self.controls = None, None, {}
        self.transcript.clear_previews()
        if self.files and self.transcript.ended and not self.transcript.error:
            self._delete_files()
        self._claim.close()
        self._working(self, False)
        self.transcript.changed.send()

    # A pause: delivery is held back here, and the engine is told to stop computing.

    async def _pause(self, reason: Pause) -> None:
        if not self._cancelled:
            self._hold_back()
            if pausing := [control.pause(reason) for control in self.controls.values()]:
                await self._unless_stopped(asyncio.gather(*map(asyncio.wrap_future, pausing)))

    def _hold_back(self) -> None:
        self._delivering.clear()
        if self.lease:
            self.lease.offer(lambda: uninterrupted(self._move_to_disk()))

    def _resume(self) -> None:
        """With `pause_after_chunk`, `_relay` lifts the engine's other pause for each chunk."""
        self._delivering.set()
        if self.lease:
            self.lease.withdraw_offer()
        reasons = [Pause.USER] if self.spec.pause_after_chunk else [Pause.USER, Pause.PHRASE]
        for control in self.controls.values():
            control.lift(*reasons)

    # On disk: the engine saves each generation, and the server a record of what was sent.

    async def _move_to_disk(self) -> None:
        """Does nothing if it has been resumed meanwhile."""
        async with self._commanding:
            if not (self.lease and (task := self._task) and self.state == "paused"):
                return
            controls = {n: self.controls[n] for n in self.transcript.open_choices}
            saving = in_daemon(
                lambda: {n: c.keep(last_chance=self._shutting_down) for n, c in controls.items()}
            )
            if not (files := await self._unless_stopped(saving)):
                return
            stored = paused.PausedRequest(self.spec, self.transcript.entries.copy(), files)
            await asyncio.to_thread(paused.write, stored)
            self.files = files
            if self._cancelled:
                self.transcript.cancel()
            self._stop()
            await asyncio.wait([task])

    def _delete_files(self) -> None:
        """In threads, since deleting a file with KV state is slow enough to hold up streams."""
        reason, loop = f"its generation is {self.state}", asyncio.get_running_loop()
        paused.delete(self.spec.id, reason)
        files, self.files = self.files.values(), {}
        self._deleting += (
            loop.run_in_executor(None, paused_store.delete, f, reason) for f in files
        )
