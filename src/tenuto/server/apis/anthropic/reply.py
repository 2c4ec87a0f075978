"""A message, whole or as events, and errors."""

from tenuto.core.errors import ContextOverflowError, TenutoError
from tenuto.core.events import Text, ToolCall
from tenuto.server.errors import dumps, message_of, status_of
from tenuto.server.replies import NO_TEXT, Object, ReplyFormat, sse
from tenuto.server.requests.transcript import RequestSpec, Transcript

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}
_SIGNATURE = "unsigned"  # some clients drop a thinking block that has none


def anthropic_error(error: TenutoError, field: str | None = None) -> Object:
    status, message = status_of(error), message_of(error, field)
    if isinstance(error, ContextOverflowError):  # at these words, Claude Code shortens its history
        message = (
            f"prompt is too long: {error.prompt_tokens} tokens > {error.context} maximum. {message}"
        )
    kind = _ERRORS.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessagesReply(ReplyFormat):
    """A list of blocks (thinking, text, calls), each of which is started, filled and stopped."""

    name = "anthropic.message"
    media_type = "text/event-stream"

    def __init__(self, spec: RequestSpec, transcript: Transcript) -> None:
        super().__init__(spec, transcript)
        self._blocks: list[Object] = []
        self._open = ""  # the type of the last block, until that is stopped

    def opening(self) -> str:
        usage = {"input_tokens": len(self.transcript.prompts.get(0, ())), "output_tokens": 0}
        return self._event("message_start", message=self._message() | {"usage": usage})

    def chunk(self, choice: int, chunk: Text = NO_TEXT, **fields: object) -> str:
        if chunk is NO_TEXT:
            return self._event("ping", **fields)
        events = self._write("thinking", chunk.thinking) + self._write("text", chunk.text)
        return events + "".join(map(self._call, chunk.tool_calls))

    def ending(self) -> str:
        events = self._stop() if self._blocks else self._start("text", text="") + self._stop()
        last = {"delta": self._reason(), "usage": self._usage(), **self._extensions()}
        return events + self._event("message_delta", **last) + self._event("message_stop")

    def failure(self, error: TenutoError) -> str:
        return self._event("error", error=anthropic_error(error)["error"])

    def whole(self) -> Object:
        self.chunk(0, self.transcript.as_one_chunk())
        self.ending()
        return self._message() | self._reason() | {"usage": self._usage(), **self._extensions()}

    def _message(self) -> Object:
        head = {"id": f"msg_{self.spec.id}", "type": "message", "role": "assistant"}
        unknown = dict.fromkeys(("stop_reason", "stop_sequence"))
        return {**head, "model": self.spec.model, "content": self._blocks, **unknown}

    def _reason(self) -> Object:
        """There is none for a cancel. "max_tokens" is the one for an answer that is cut off."""
        result = self.transcript.results[0]
        if result.finish_reason != "stop":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if result.stop and not result.tool_calls:
            return {"stop_reason": "stop_sequence", "stop_sequence": result.stop}
        return {
            "stop_reason": "tool_use" if result.tool_calls else "end_turn",
            "stop_sequence": None,
        }

    def _usage(self) -> Object:
        """Here the input's three counts add up to the prompt."""
        usage = self.transcript.usage()
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.answer,
        }

    def _write(self, kind: str, text: str) -> str:
        if not text:
            return ""
        empty = {"thinking": "", "signature": ""} if kind == "thinking" else {"text": ""}
        events = "" if self._open == kind else self._start(kind, **empty)
        self._blocks[-1][kind] += text
        return events + self._delta(f"{kind}_delta", **{kind: text})

    def _call(self, call: ToolCall) -> str:
        events = self._start("tool_use", id=call.id, name=call.name, input={})
        arguments = self._blocks[-1]["input"] = dict(call.arguments)
        return (
            events + self._delta("input_json_delta", partial_json=dumps(arguments)) + self._stop()
        )

    def _start(self, kind: str, **fields: object) -> str:
        events, self._open = self._stop(), kind
        self._blocks.append(block := {"type": kind, **fields})
        return events + self._block_event("start", content_block=block)

    def _stop(self) -> str:
        kind, self._open, events = self._open, "", ""
        if kind == "thinking":
            self._blocks[-1]["signature"] = _SIGNATURE
            events = self._delta("signature_delta", signature=_SIGNATURE)
        return events + self._block_event("stop") if kind else ""

    def _delta(self, kind: str, **fields: object) -> str:
        return self._block_event("delta", delta={"type": kind, **fields})

    def _block_event(self, kind: str, **fields: object) -> str:
        return self._event(f"content_block_{kind}", index=len(self._blocks) - 1, **fields)

    def _event(self, kind: str, **fields: object) -> str:
        return f"event: {kind}\n" + sse({"type": kind, **fields, **self._tell_preview()})
