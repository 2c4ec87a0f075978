"""Tenuto's own replies: the library's events, one a line, so that nothing is lost on the way."""

from tenuto.core.errors import TenutoError
from tenuto.core.events import Done, Event, Notice, Preview, PromptProgress, Text
from tenuto.formats import wire
from tenuto.server.dialects.dialect import Dialect, Object
from tenuto.server.errors import dumps, own_error
from tenuto.server.terms import Outcome


class Events(Dialect):
    media_type = "application/x-ndjson"

    def notice(self, notice: Notice) -> str:
        return _line(notice)

    def text(self, choice: int, chunk: Text) -> str:
        self._told[choice] = Preview(self._told[choice]).after(chunk.text).text
        return _line(chunk)

    def progress(self, choice: int, progress: PromptProgress) -> str:
        return _line(progress)

    def heartbeat(self) -> str:
        return "\n"

    def ending(self, outcome: Outcome) -> str:
        return dumps(self.whole(outcome)) + "\n"

    def failure(self, error: TenutoError) -> str:
        return dumps({"event": "Failed", **own_error(error)}) + "\n"

    def whole(self, outcome: Outcome) -> Object:
        return wire.encode(Done(outcome.results[0]))

    def _preview_chunk(self, choice: int) -> str:
        self._told[choice] = self.previews[choice]
        return _line(Preview(self._told[choice]))


def _line(event: Event) -> str:
    return dumps(wire.encode(event)) + "\n"
