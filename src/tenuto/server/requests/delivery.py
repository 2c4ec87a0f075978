"""Sends a request's transcript to one client, in the format of the request that began it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tenuto.core.errors import TenutoError
from tenuto.core.events import Done, Failed, Preview, PromptProgress, Text
from tenuto.server.errors import FAILURE, Json, StoppedError, reason_of
from tenuto.server.replies import ReplyFormat
from tenuto.server.requests.tracked import TrackedRequest
from tenuto.server.requests.transcript import Entry
from tenuto.server.waiting import while_connected

SEND_SECONDS = 120  # a client whose buffers stay full for so long is taken to have left
DELIVERY = "tenuto.delivery"  # the key in a request's scope for its `TranscriptResponse`


@dataclass(frozen=True, slots=True)
class Place:
    """How far a reply had come when its server put the answer on disk. Another can go on there."""

    generation_id: str
    was_running: bool
    stream: bool
    offset: int | None
    entries: int | None  # None if not even its opening was sent


class TranscriptResponse(Response):
    """A failure before the first byte is raised, and so gets its own status."""

    def __init__(
        self, request: TrackedRequest, heartbeat_seconds: float, stream: bool, offset: int | None
    ) -> None:
        """`offset` is given by a client that attaches again: the characters that it has."""
        super().__init__()
        self._request, self._heartbeat_seconds = request, heartbeat_seconds
        self._stream, self._offset = stream, offset
        self._reply = ReplyFormat.by_name[request.spec.reply_format](
            request.spec, request.transcript
        )
        self._to_skip = [offset or 0] * request.spec.choices
        self._headers_sent = {"x-generation-id": request.spec.id, "cache-control": "no-cache"}
        self._sent_before: int | None = None
        self.stopped_at: Place | None = None  # set just before the client is told of that

    @classmethod
    def going_on(cls, request: TrackedRequest, heartbeat_seconds: float, place: Place) -> Self:
        response = cls(request, heartbeat_seconds, place.stream, place.offset)
        response._sent_before = place.entries
        return response

    def last_words(self, error: TenutoError) -> bytes:
        """What would end its stream with that error."""
        return (
            type(self._reply)(self._request.spec, self._request.transcript).failure(error).encode()
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[DELIVERY] = self
        with self._request.reading():
            sending = (
                self._send_stream(send) if self._stream else self._send_whole(scope, receive, send)
            )
            await while_connected(receive, sending)
        if error := self._request.transcript.error:
            scope[FAILURE] = reason_of(error)

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        transcript = self._request.transcript
        while not transcript.ended:
            await self._wait(self._heartbeat_seconds)
        self._note_place()
        if transcript.error:
            raise transcript.error
        await Json(self._reply.whole(), headers=self._headers_sent)(scope, receive, send)

    async def _send_stream(self, send: Send) -> None:
        if self._offset is None:
            await self._request.started()
        headers = {"content-type": self._reply.media_type, "x-accel-buffering": "no"}
        encoded = [(k.encode(), v.encode()) for k, v in (self._headers_sent | headers).items()]
        await send({"type": "http.response.start", "status": 200, "headers": encoded})
        with suppress(TimeoutError):
            async for text in self._texts():
                if data := text.encode(errors="replace"):
                    async with asyncio.timeout(SEND_SECONDS):
                        await send({"type": "http.response.body", "body": data, "more_body": True})
            await send({"type": "http.response.body"})

    async def _texts(self) -> AsyncIterator[str]:
        """The stream's text, with a heartbeat whenever there has been nothing else to send."""
        reply, transcript, read = self._reply, self._request.transcript, self._sent_before or 0
        clock = asyncio.get_running_loop().time
        opening = reply.opening() + "".join(map(self._format, transcript.entries[:read]))
        yield opening if self._sent_before is None else ""
        due = clock() + self._heartbeat_seconds
        while read < len(transcript.entries) or not transcript.ended:
            if read == len(transcript.entries) and reply.previews == self._previews():
                await self._wait(due - clock())
            entries = transcript.entries[read : read + 256]
            read += len(entries)
            latest = read == len(transcript.entries)
            text = self._format_latest(entries) if latest else "".join(map(self._format, entries))
            if text or clock() >= due:
                yield text or reply.heartbeat()
                due = clock() + self._heartbeat_seconds
            if not latest:
                await asyncio.sleep(0)  # a reader who is far behind must not hold up the others
        reply.previews = [""] * len(reply.previews)
        self._note_place()
        yield reply.failure(transcript.error) if transcript.error else reply.ending()

    def _note_place(self) -> None:
        request = self._request
        if isinstance(error := request.transcript.error, StoppedError):
            sent = sum(not isinstance(event, Failed) for _, event in request.transcript.entries)
            how = self._stream, self._offset, sent if self._stream else None
            self.stopped_at = Place(request.spec.id, error.was_running, *how)

    async def _wait(self, seconds: float) -> None:
        if not await self._request.transcript.changed.wait(seconds):
            self._request.check_on_disk()

    def _previews(self) -> list[str]:
        """There is none for a reader whose offset is still ahead of the text."""
        both = zip(self._request.transcript.previews, self._to_skip, strict=True)
        return ["" if to_skip else preview for preview, to_skip in both]

    def _format_latest(self, entries: list[Entry]) -> str:
        """For the newest entries: each choice's last chunk carries its current preview."""
        transcript = self._request.transcript
        last = {choice: n for n, (choice, event) in enumerate(entries) if isinstance(event, Text)}
        text = "".join(
            self._format(entry, transcript.previews[entry[0]] if last.get(entry[0]) == n else None)
            for n, entry in enumerate(entries)
        )
        self._reply.previews = self._previews()
        return text if transcript.ended else text + self._reply.new_previews()

    def _format(self, entry: Entry, preview: str | None = None) -> str:
        """Without a new `preview`, a chunk carries what its text leaves of the previous one."""
        (choice, event), previews = entry, self._reply.previews
        if to_skip := self._to_skip[choice]:
            if not isinstance(event, Text):
                return ""
            self._to_skip[choice] = max(0, to_skip - len(event.text))
            if len(event.text) <= to_skip:
                return ""
            event = replace(event, text=event.text[to_skip:], thinking="")
        if isinstance(event, Text):
            left = Preview(previews[choice]).after(event.text).text
            previews[choice] = left if preview is None else preview
        elif isinstance(event, Done | Failed):  # the stream's ending words those
            return ""
        unasked = isinstance(event, PromptProgress) and not self._request.spec.progress
        return "" if unasked else self._reply.event(choice, event)
