"""What `AnswerParser` makes of an answer's pieces."""

from tenuto.core.sequence import Segment, Sequence, Shape
from tenuto.core.settings import Settings
from tenuto.text.answer import AnswerParser
from tenuto.text.dialects import Call

TOOLS = {"f": {"properties": {"a": {"type": "string"}, "n": {"type": "integer"}}}, "g": {}}


def events(pieces, prompt=(1,), stop=(), **shape):
    sequence = Sequence(prompt, Settings(stop=stop), 0, 99, shape=Shape(**{"tools": TOOLS} | shape))
    parser = AnswerParser(sequence)
    return [*(parser.feed(Segment("model", (0,), piece)) for piece in pieces), parser.flush()]


def summed(pieces, **shape):
    found = events(pieces, **shape)
    calls = [Call(call.name, call.arguments) for event in found for call in event.tool_calls]
    return "".join(e.thinking for e in found), "".join(e.text for e in found), calls
