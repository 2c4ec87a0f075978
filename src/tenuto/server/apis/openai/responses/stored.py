"""The responses that a later request may go on from. They are kept only in memory."""

from collections import OrderedDict
from dataclasses import dataclass
from time import monotonic

from tenuto.server.apis.openai.responses.reply import ResponsesReply
from tenuto.server.errors import dumps
from tenuto.server.replies import Object
from tenuto.server.requests.tracked import TrackedRequest

KEEP_HOURS = 24
MAX_CHARS = 2**25  # of all conversations, as JSON


@dataclass
class StoredResponse:
    items: list[Object]  # its whole conversation
    response: Object
    chars: int
    used_at: float


class StoredResponses:
    def __init__(self) -> None:
        self._coming: dict[str, tuple[TrackedRequest, list[Object]]] = {}
        self._stored = OrderedDict[str, StoredResponse]()  # longest unused first
        self._chars = 0

    def add(self, request: TrackedRequest, items: list[Object]) -> None:
        """It is stored if it ends well."""
        self._settle()
        self._coming[f"resp_{request.spec.id}"] = request, items

    def get(self, response_id: str) -> StoredResponse | None:
        self._settle()
        if stored := self._stored.get(response_id):
            stored.used_at = monotonic()
            self._stored.move_to_end(response_id)
        return stored

    def delete(self, response_id: str) -> None:
        if stored := self._stored.pop(response_id, None):
            self._chars -= stored.chars

    def _settle(self) -> None:
        for name, (request, items) in list(self._coming.items()):
            if request.transcript.ended or request.on_disk:
                del self._coming[name]
            if request.transcript.final_state == "done":
                response = ResponsesReply(request.spec, request.transcript).whole()
                self.delete(name)
                chars, whole = len(dumps([items, response])), [*items, *response["output"]]
                self._stored[name] = StoredResponse(whole, response, chars, monotonic())
                self._chars += chars
        while self._stored:
            name, oldest = next(iter(self._stored.items()))
            if self._chars <= MAX_CHARS and monotonic() - oldest.used_at < KEEP_HOURS * 3600:
                break
            self.delete(name)
