"""One request's generations, from the wait for a model to the last chunk.

A request outlives its connections. While it has a model, one task moves events from the engine into
its transcript. Paused on disk it has no task and no model, and a resume starts both anew.
"""

import asyncio
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

from tenuto.api.control import Control
from tenuto.api.model import LoadedModel
from tenuto.api.reply import Reply
from tenuto.core.errors import LimitError, ModelFileError, StorageError, TenutoError
from tenuto.core.events import Done, Event, Failed, GenerationState, Preview, Text
from tenuto.engine.job import Pause
from tenuto.engine.saving import paused_store
from tenuto.server.errors import HttpError, expected, log, request_id
from tenuto.server.redaction import reason_of
from tenuto.server.requests import paused
from tenuto.server.requests.chunks import Chunker
from tenuto.server.requests.dispatch import Begin, Dispatcher, Submission
from tenuto.server.requests.spec import Outcome, RequestSpec
from tenuto.server.requests.transcript import Transcript
from tenuto.server.waiting import in_daemon, uninterrupted

# A hang-up and the resume after it come on two connections, and may be noticed in either order.
LATE_HANG_UP_SECONDS = 2.0

_EVENTS_AT_ONCE = 256
_GONE = "This generation has ended on another server, or expired."
_REPLACED = (
    "{}, or a model of its team, has other weights now than this generation was made with. "
    "Give the name back to those and resume it, or cancel it."
)
_T = TypeVar("_T")


class TrackedRequest:
    def __init__(
        self,
        stored: paused.PausedRequest,
        dispatcher: Dispatcher,
        memory_seconds: float,
        working: Callable[["TrackedRequest", bool], None],
    ) -> None:
        """After `memory_seconds` of pause it moves to disk. `working` is told of its tasks."""
        self.spec: RequestSpec = stored.spec
        self.transcript = Transcript(stored.spec.choices, stored.entries)
        self.files: Mapping[int, Path] = stored.files  # they stay until the end
        self.submission: Submission | None = None
        self.began = monotonic()
        self.request_id = request_id.get()  # for the log: the request that began it, or found it
        self.model_name: str | None = None  # as the store has it
        self._dispatcher, self._memory_seconds, self._working = dispatcher, memory_seconds, working
        self._prompts: dict[int, tuple[int, ...]] = {}
        self._load_seconds = self._total_seconds = 0.0
        self._task: asyncio.Task[None] | None = None
        self._going = asyncio.Event()  # nothing is added to the transcript while it is paused
        self._commanding = asyncio.Lock()  # never held while waiting for a model
        self._overdue: asyncio.Task[None] | None = None
        self._refusal: TenutoError | None = None  # why the latest submission failed
        self._readers = 0
        self._resumed_at = -math.inf
        self._deleting: list[asyncio.Future[None]] = []
        self._cancelled = False
        self._last_chance = False  # to be saved

    @property
    def state(self) -> GenerationState:
        if self.transcript.error:
            return "failed"
        if self.transcript.ended:
            reasons = {result.finish_reason for result in self.transcript.results.values()}
            return "cancelled" if "cancelled" in reasons else "done"
        if not self._going.is_set():
            return "paused"
        waiting = all(control.state == "queued" for control in self._controls)
        return "queued" if waiting else "running"

    @property
    def on_disk(self) -> bool:
        return self._task is None and not self.transcript.ended

    @property
    def weight(self) -> int:
        """A measure of its memory, in chunks."""
        return len(self.transcript.entries) + sum(map(len, self._prompts.values())) // 8

    @property
    def outcome(self) -> Outcome:
        choices = range(self.spec.choices)
        prompts = tuple(self._prompts.get(choice, ()) for choice in choices)
        return Outcome(
            tuple(self.transcript.results[choice] for choice in choices),
            tuple(self.transcript.usage(choice, len(prompts[choice])) for choice in choices),
            prompts,
            self._load_seconds,
            self._total_seconds or monotonic() - self.began,
            self.transcript.notices,
        )

    @contextmanager
    def reading(self) -> Iterator[None]:
        """When the last reader leaves, that cancels it, unless it is paused, or may have been when
        the reader hung up."""
        attached_at = monotonic()
        self._readers += 1
        try:
            yield
        finally:
            self._readers -= 1
            may_be_late = self._resumed_at >= max(attached_at, monotonic() - LATE_HANG_UP_SECONDS)
            if not self._readers and self._going.is_set() and not may_be_late:
                self.cancel()

    def start(self, begin: Begin, keep_alive: float | None, held: ExitStack | None = None) -> None:
        """`held` is closed when the request next has no task."""
        self._refusal = None
        self._going.set()
        self._task = asyncio.create_task(self._run(begin, keep_alive))
        self._task.add_done_callback(lambda _: self._stopped(held))
        self._working(self, True)

    async def started(self) -> None:
        """Waits until the engine has it, and raises if that could not be."""
        await self._submitted()
        if self._refusal:
            raise self._refusal

    async def pause(self) -> None:
        """Returns once nothing is being computed for it."""
        async with self._commanding:
            if self._task and not self._cancelled:
                self._rest()
                await self._halt(Pause.USER)

    def prepare_to_save(self) -> None:
        """In the background. Whoever stops a server may not wait long for it."""
        for control in self._controls[:1]:
            in_daemon(control.prepare_to_save)

    async def release(self, *, last_chance: bool = False) -> None:
        """Pauses it on disk, and lets go of its model. `last_chance`: the server is ending."""
        self._last_chance |= last_chance
        await self.pause()
        await self._submitted()
        await self._give_up()

    async def resume(self, pause_after_chunk: bool | None = None) -> None:
        async with self._commanding:
            if self._last_chance:
                raise LimitError("The server is shutting down. Resume this when it is back.")
            if pause_after_chunk is not None:
                self.spec = replace(self.spec, pause_after_chunk=pause_after_chunk)
            if not self._going.is_set():
                self._resumed_at = monotonic()
            if not self.on_disk:
                return self._go_on()
            self._restore()
        return await self.started()

    def cancel(self) -> None:
        if self.on_disk:
            with paused.claimed(self.spec.id):
                self.transcript.cancel()
                self._delete()
                return self._stopped(None)
        self._cancelled = True
        if not self.submission:
            self.transcript.cancel()
            return self._stop()
        for control in self._controls:
            control.cancel()
        return self._go_on()

    async def ended(self) -> None:
        """Waits for its end, and for the deletion of its files if that has begun."""
        while not self.transcript.ended:
            await self.transcript.changed.wait()
        await asyncio.gather(*self._deleting)

    def check_on_disk(self) -> None:
        """Fails it if it was waiting on disk, and is no longer there."""
        if self.on_disk and not all(path.exists() for path in self.files.values()):
            self.fail(HttpError(404, _GONE))

    def fail(self, error: TenutoError) -> None:
        """Its readers are told, and what it has on disk stays."""
        self._refusal = None if self.submission or self.files else error
        self.transcript.fail(error)
        self._stop()

    @property
    def _controls(self) -> list[Control]:
        return (
            [reply.control for reply in self.submission.replies.values()] if self.submission else []
        )

    async def _run(self, begin: Begin, keep_alive: float | None) -> None:
        spec, choices = self.spec, self.transcript.open_choices
        try:
            self.submission = submission = await self._dispatcher.submit(
                spec, begin, choices, keep_alive
            )
        except Exception as error:
            self._refusal = expected(error)
            if not self.files:
                self.transcript.fail(self._refusal)
            return
        with submission.lease:
            try:
                await self._follow(submission, held=spec.pause_after_chunk)
            except Exception as error:
                self.transcript.fail(expected(error))
            finally:
                for control in self._controls:
                    control.abandon()

    async def _follow(self, submission: Submission, *, held: bool) -> None:
        self.spec = replace(self.spec, context=submission.context)
        self.model_name = submission.name
        self._load_seconds += submission.load_seconds
        self._prompts |= {n: reply.control.prompt for n, reply in submission.replies.items()}
        if not self._going.is_set():
            for control in self._controls:
                control.pause(Pause.USER)
            self._rest()
        elif held:  # a resume may have called off the pauses while the model was loading
            self._go_on()
        self.transcript.changed.send()
        # A cancelled TaskGroup leaves a cycle, which would keep the host until a full collection.
        pumps = [
            asyncio.create_task(self._pump(n, r.control)) for n, r in submission.replies.items()
        ]
        try:
            await asyncio.gather(*pumps)
        finally:
            for pump in pumps:
                pump.cancel()

    async def _pump(self, choice: int, control: Control) -> None:
        """A restored generation repeats its text from the start, and that much is passed over."""
        chunker = Chunker(self.spec.chunking, previewing="preview" in self.spec.details)
        generation = control.generation
        repeats, read, ended = len(list(self.transcript.chunks(choice))), 0, False
        while not ended:
            await self._going.wait()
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
                await self._going.wait()
                if isinstance(chunk, Text) and chunk.text and not ended:
                    await self._pause_for_chunk()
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

    async def _pause_for_chunk(self) -> None:
        """The engine has usually stopped there by itself, and this does not wait."""
        async with self._commanding:
            if self.spec.pause_after_chunk and not self._cancelled:
                self._rest()
                await self._halt(Pause.PHRASE)

    async def _submitted(self) -> None:
        while self._task and not self.submission:
            await self.transcript.changed.wait()

    async def _halt(self, reason: Pause) -> None:
        pausing = [asyncio.wrap_future(control.pause(reason)) for control in self._controls]
        await self._unless_stopped(asyncio.gather(*pausing))

    async def _unless_stopped(self, work: "asyncio.Future[_T]") -> _T | None:
        """An engine that hangs never answers, but the watchdog then ends the task."""
        if self._task:
            either: list[asyncio.Future[Any]] = [work, self._task]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return work.result() if work.done() and self._task else None

    def _rest(self) -> None:
        self._going.clear()
        if self.submission and not self._overdue:
            self.submission.lease.offer(self._give_up)
            self._overdue = asyncio.create_task(self._release_later())

    def _go_on(self) -> None:
        self._going.set()
        self._forget_rest()
        for control in self._controls:
            control.lift(Pause.USER, *(() if self.spec.pause_after_chunk else (Pause.PHRASE,)))

    def _forget_rest(self) -> None:
        if self._overdue:
            self._overdue.cancel()
            self._overdue = None
        if self.submission:
            self.submission.lease.offer(None)

    async def _release_later(self) -> None:
        await asyncio.sleep(self._memory_seconds)
        try:
            await self._give_up()
        except TenutoError as error:
            log.warning("%s stays paused in memory: %s", self.request_id, reason_of(error))

    async def _give_up(self) -> None:
        await uninterrupted(self._move_to_disk())

    async def _move_to_disk(self) -> None:
        """Unless it has been resumed meanwhile."""
        async with self._commanding:
            submission, task = self.submission, self._task
            if not (submission and task and self.state == "paused"):
                return
            choices = self.transcript.open_choices
            controls = [submission.replies[choice].control for choice in choices]
            keeping = in_daemon(lambda: [c.keep(last_chance=self._last_chance) for c in controls])
            if not (paths := await self._unless_stopped(keeping)):
                return
            files = dict(zip(choices, paths, strict=True))
            stored = paused.PausedRequest(self.spec, self.transcript.entries.copy(), files)
            await asyncio.to_thread(paused.write, stored)
            self.files = files
            if self._cancelled:
                self.transcript.cancel()
            self._stop()
            await asyncio.wait([task])

    def _restore(self) -> None:
        files, held = self.files, ExitStack()
        held.enter_context(paused.claimed(self.spec.id))

        def restore(model: LoadedModel, choice: int) -> Reply:
            if not files[choice].exists():
                raise HttpError(404, _GONE)
            try:
                return model.restore(files[choice])
            except ModelFileError as error:
                raise HttpError(409, _REPLACED.format(model.name)) from error
            except StorageError as error:
                raise HttpError(409, str(error)) from error

        self.start(restore, None, held)

    def _delete(self) -> None:
        """A file with KV state is large enough for its deletion to hold up other streams."""
        reason, loop = f"its generation is {self.state}", asyncio.get_running_loop()
        paused.delete(self.spec.id, reason)
        files, self.files = self.files.values(), {}
        self._deleting += (
            loop.run_in_executor(None, paused_store.delete, f, reason) for f in files
        )

    def _stop(self) -> None:
        if self._task:
            self._task.cancel()
        else:
            self._stopped(None)

    def _stopped(self, held: ExitStack | None) -> None:
        self._forget_rest()
        self._going.clear()
        self._task = self.submission = None
        self.transcript.clear_previews()
        if self.transcript.ended:
            self._total_seconds = self._total_seconds or monotonic() - self.began
            if self.files and not self.transcript.error:
                self._delete()
        if held:
            held.close()
        self._working(self, False)
        self.transcript.changed.send()
