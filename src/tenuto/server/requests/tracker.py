"""The requests that a server knows by their ids: working, paused on disk, and lately ended."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from time import monotonic
from weakref import WeakValueDictionary

from tenuto.core.errors import EngineError, LimitError, TenutoError
from tenuto.engine.saving.paused_store import KEEP_DAYS
from tenuto.server.bodies import GenerationRequest
from tenuto.server.config import Config
from tenuto.server.errors import HttpError, StoppedError, log, reason_of
from tenuto.server.requests import paused
from tenuto.server.requests.tracked import TrackedRequest
from tenuto.server.requests.transcript import NATIVE_FORMAT, RequestSpec
from tenuto.server.residents import Residents
from tenuto.server.waiting import in_daemon

_READABLE_SECONDS = 300
_READABLE_ENTRIES = 50_000  # in all ended requests, each of which counts as at least _LEAST_ENTRIES
_LEAST_ENTRIES = 50
_UNKNOWN = (
    f"There is no such generation. One that has ended is kept for {_READABLE_SECONDS // 60} "
    f"minutes at most, and one that is paused for {KEEP_DAYS} days."
)
_STOPPING = "The server is shutting down."


class RequestTracker:
    def __init__(
        self, config: Config, residents: Residents, ended: Callable[[TrackedRequest], None]
    ) -> None:
        self.working: set[TrackedRequest] = set()  # that have a model, or wait for one
        self.stopping = False
        self._config, self._report_end = config, ended
        self._new = partial(TrackedRequest, residents, self._work_changed)
        # Weak, so that a request on disk stays in memory only while it has readers.
        self._by_id = WeakValueDictionary[str, TrackedRequest]()
        self._ended = OrderedDict[TrackedRequest, tuple[int, asyncio.TimerHandle]]()
        self._ended_entries = 0
        self._watchdog: asyncio.Task[None] | None = None

    async def start(self, body: GenerationRequest) -> TrackedRequest:
        spec = body.spec()
        if body.generation_id is not None:  # the caller chose it, so it may be in use
            stored = await asyncio.to_thread(paused.read, spec.id)
            if stored or ((known := self._by_id.get(spec.id)) and known in self.working):
                raise HttpError(
                    409, "This generation_id is in use. Choose another, or cancel that."
                )
        self.check_open()
        limits = self._config.limits
        busy = sum(request.spec.choices for request in self.working if request.state != "paused")
        if busy + spec.choices > limits.parallel + limits.max_queue:
            raise LimitError(
                f"The server is busy: {busy} generations are running or waiting. "
                "Try again later, or raise --max-queue."
            )
        if len(self.working) >= limits.parallel + limits.max_queue + limits.max_paused:
            raise LimitError("Too many generations are paused. Resume or cancel some.")
        request = self._by_id[spec.id] = self._new(spec)
        request.outlives_client = not body.cancel_on_disconnect
        request.start(body.begin, body.keep_alive)
        return request

    async def find(self, generation_id: str) -> TrackedRequest:
        request = self._by_id.get(generation_id)
        if request is None or request.on_disk:
            stored = await asyncio.to_thread(paused.read, generation_id)
            request = self._by_id.get(generation_id)
            if stored and request is None:
                request = self._by_id[generation_id] = self._new(*stored)
            elif not stored and request and request.on_disk:
                request = None
        if request is None:
            raise HttpError(404, _UNKNOWN)
        return request

    def has(self, generation_id: str) -> bool:
        """In memory, and not only on disk."""
        request = self._by_id.get(generation_id)
        return request is not None and (not request.on_disk or request.has_readers)

    def without_record(self, generation_id: str) -> TrackedRequest:
        """To cancel a request whose record is damaged. A reader may still hold the real one."""
        blank = self._new(RequestSpec(generation_id, "", NATIVE_FORMAT))
        return self._by_id.setdefault(generation_id, blank)

    async def unfinished(self) -> list[TrackedRequest]:
        found = {}
        for stored in await in_daemon(paused.read_all):
            found[stored.spec.id] = self._new(*stored)
            await asyncio.sleep(0)  # there may be a thousand, each with thousands of chunks
        found |= {request.spec.id: request for request in self.working}
        return sorted(found.values(), key=lambda request: request.spec.created)

    def forget(self, request: TrackedRequest) -> None:
        """One that has ended can then no longer be read."""
        if request in self._ended:
            weight, timer = self._ended.pop(request)
            self._ended_entries -= weight
            timer.cancel()
        if self._by_id.get(request.spec.id) is request:
            del self._by_id[request.spec.id]

    def check_open(self) -> None:
        if self.stopping:
            raise LimitError(f"{_STOPPING} Try again later.")

    async def drain(self, hurry: Callable[[], bool]) -> None:
        """Gives answers a while to end, and pauses the rest on disk."""
        self.stopping, deadline = True, monotonic() + self._config.grace_seconds
        for request in self.working:
            if control := next(iter(request.controls.values()), None):
                in_daemon(control.prepare_to_save)  # hashing is slow, and the exit may not wait
        while any(request.state != "paused" for request in self.working):
            if hurry() or monotonic() > deadline:
                break
            await asyncio.sleep(0.05)
        await asyncio.gather(*map(self._save_or_fail, list(self._by_id.values())))

    async def _save_or_fail(self, request: TrackedRequest) -> None:
        was_running = request.state != "paused"
        if request.lease and not self._hangs(request):
            try:
                await request.release(shutting_down=True)
            except TenutoError as error:
                log.error("%s is lost: %s", request.request_id, reason_of(error))
        if not request.transcript.ended:
            resume = f"It is paused on disk: POST /api/generations/{request.spec.id}/resume."
            (stopped := StoppedError(f"{_STOPPING} {resume}")).was_running = was_running
            request.fail(stopped if request.files else LimitError(f"{_STOPPING} Ask again later."))

    def _work_changed(self, request: TrackedRequest, working: bool) -> None:
        (self.working.add if working else self.working.discard)(request)
        if working and not self._watchdog:
            self._watchdog = asyncio.create_task(self._watch())
        if request.transcript.ended and request not in self._ended:
            self._report_end(request)
            self._keep_readable(request)

    def _keep_readable(self, request: TrackedRequest) -> None:
        weight = max(_LEAST_ENTRIES, request.transcript.weight)
        timer = asyncio.get_running_loop().call_later(_READABLE_SECONDS, self.forget, request)
        self._ended[request] = weight, timer
        self._ended_entries += weight
        while self._ended_entries > _READABLE_ENTRIES and len(self._ended) > 1:
            self.forget(next(iter(self._ended)))

    async def _watch(self) -> None:
        """Fails the requests whose engine hangs in a step, so that no client waits for ever."""
        while self.working:
            await asyncio.sleep(self._config.stall_seconds / 8)
            for request in [request for request in self.working if self._hangs(request)]:
                request.fail(EngineError("The model has stopped answering. Restart the server."))
        self._watchdog = None

    def _hangs(self, request: TrackedRequest) -> bool:
        lease = request.lease
        return lease is not None and lease.resident.hangs(self._config.stall_seconds)
