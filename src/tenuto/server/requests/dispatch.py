"""Gets a request its model, and starts its generations there."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import takewhile
from time import monotonic
from typing import Any, TypeAlias, TypeVar

from tenuto.api.model import LoadedModel
from tenuto.api.reply import Reply
from tenuto.core.errors import UnsupportedModelError
from tenuto.core.events import ignore
from tenuto.core.settings import Settings
from tenuto.hosting.host import Host
from tenuto.hosting.partners import Partners, partners_of
from tenuto.server.errors import no_such_model
from tenuto.server.requests.spec import RequestSpec
from tenuto.server.residents import Lease, Residents
from tenuto.store import ModelEntry, Store
from tenuto.store.entry import StoredModel
from tenuto.text.template import choose_template

Begin: TypeAlias = Callable[[LoadedModel, int], Reply]  # starts one of the choices; it may block

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Submission:
    name: str
    lease: Lease
    replies: dict[int, Reply]
    context: int
    load_seconds: float


class Dispatcher:
    def __init__(self, store: Store, residents: Residents) -> None:
        self._store, self._residents = store, residents
        # Prompts have threads of their own, so that a pause never waits behind a crowd of them,
        # and so many that a short one never waits behind a few long ones.
        self._writers = ThreadPoolExecutor(32, "tenuto-prompt")

    async def find(self, name: str) -> ModelEntry:
        return await asyncio.to_thread(self._find, name)

    def find_team(self, name: str, changes: Mapping[str, Any]) -> tuple[ModelEntry, Partners]:
        """It blocks. Whether a drafter is looked for is up to the model, not its first request."""
        entry = self._find(name)
        defaults = Settings().updated(entry.parameters)
        partners = partners_of(
            defaults.updated(changes), lambda other: StoredModel.of(self._find(other))
        )
        return entry, replace(partners, auto=defaults.draft == "auto" and not defaults.cascade)

    async def using(
        self,
        name: str,
        work: Callable[[LoadedModel], _T],
        keep_alive: float | None = None,
        context: int | None = None,
    ) -> _T:
        """Runs `work` in a thread, with the model held in memory."""
        entry, partners = await asyncio.to_thread(self.find_team, name, {})
        with await self._residents.lease(entry, keep_alive, context, partners) as lease:
            return await self._in_thread(lease, entry, partners, context, work)

    async def submit(
        self, spec: RequestSpec, begin: Begin, choices: Iterable[int], keep_alive: float | None
    ) -> Submission:
        began = monotonic()
        entry, partners = await asyncio.to_thread(self.find_team, spec.model, spec.team)
        with ExitStack() as on_failure:
            lease = await self._residents.lease(entry, keep_alive, spec.context, partners)
            on_failure.enter_context(lease)
            load_seconds, left = monotonic() - began, threading.Event()
            on_failure.callback(left.set)

            def start(model: LoadedModel) -> Submission:
                replies = _start_all(model, begin, takewhile(lambda _: not left.is_set(), choices))
                return Submission(entry.name, lease, replies, model.context, load_seconds)

            submission = await self._in_thread(
                lease, entry, partners, spec.context, start, held=spec.pause_after_chunk
            )
            on_failure.pop_all()
        return submission

    def _find(self, name: str) -> ModelEntry:
        if entry := self._store.find(name):
            return entry
        raise no_such_model(name)

    async def _in_thread(
        self,
        lease: Lease,
        entry: ModelEntry,
        partners: Partners,
        context: int | None,
        work: Callable[[LoadedModel], _T],
        *,
        held: bool = False,
    ) -> _T:
        host, context = lease.resident.model, lease.resident.context_for(context or entry.context)
        if not isinstance(host, Host):
            raise UnsupportedModelError(
                f"{entry.name} is an embedding model, and writes no text. Choose a chat model."
            )

        def find(name: str) -> StoredModel:
            return partners.named.get(name) or StoredModel.of(self._find(name))

        def run() -> _T:
            with host.borrow():
                metadata = host.header.metadata
                template = choose_template(entry.template, metadata, host.vocabulary, ignore)
            return work(LoadedModel(host, template, False, find, entry, context, held=held))

        return await asyncio.wrap_future(self._writers.submit(run))


def _start_all(model: LoadedModel, begin: Begin, choices: Iterable[int]) -> dict[int, Reply]:
    replies = {}
    with ExitStack() as on_failure:
        for choice in choices:
            replies[choice] = begin(model, choice)
            on_failure.callback(replies[choice].control.abandon)
        on_failure.pop_all()
    return replies
