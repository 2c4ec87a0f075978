"""The JSON record in a saved generation's file. The types here are its layout.

A file may come from anywhere, so every value is checked when it is read.
"""

import json
import re
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, Field, PlainSerializer, PlainValidator, StrictBool, TypeAdapter

from tenuto.core.checks import INT32_MAX
from tenuto.core.events import Logprob
from tenuto.core.files import could_be_path
from tenuto.core.messages import parse_messages, valid_text
from tenuto.core.sequence import Segment, Sequence, Shape
from tenuto.core.settings import Settings, json_schema
from tenuto.core.team import as_json, unsaved, without_credentials
from tenuto.engine.saving.origin import Origin
from tenuto.text.dialects import dialect_named
from tenuto.text.lark import check_grammar


def _checked_origin(origin: Origin) -> Origin:
    texts = (origin.name, origin.path, origin.sha256, origin.build, *origin.partners.values())
    texts += (origin.adapter_path, origin.adapter_sha256, origin.projector_path)
    if not (2 <= origin.context <= INT32_MAX and all(map(could_be_path, texts))):
        raise ValueError("no model was ever loaded like this")
    return origin


def _checked_shape(shape: Shape) -> Shape:
    texts = [shape.grammar or "", shape.prefill, *shape.spellings.values(), *shape.wrappers]
    if shape.thinking:
        texts += (tags := shape.thinking[:2])
        if not all(tags):
            raise ValueError("a tag is empty")
    "".join(texts).encode()  # refuses lone surrogates
    if not all((*shape.wrappers, *shape.spellings.values())):
        raise ValueError("a marker is empty")
    if shape.dialect is not None:
        dialect_named(shape.dialect)
    if shape.grammar is not None:
        check_grammar(shape.grammar)
    re.compile(shape.trigger.encode())
    return replace(shape, tools={name: json_schema(name, s) for name, s in shape.tools.items()})


Count = Annotated[int, Field(strict=True, ge=0, le=INT32_MAX)]
Tokens = tuple[Count, ...]
WithImages = tuple[Annotated[int, Field(strict=True, ge=-INT32_MAX, le=INT32_MAX)], ...]
PromptTokens = Annotated[Tokens, Field(min_length=1)]
Name = Annotated[str, AfterValidator(valid_text)]
Hex = Annotated[bytes, PlainValidator(bytes.fromhex), PlainSerializer(bytes.hex)]


class LogprobRecord(NamedTuple):
    token: int
    piece: Hex
    logprob: float
    top: list["LogprobRecord"]


class SegmentRecord(NamedTuple):
    model: Name
    tokens: Tokens
    data: Hex
    logprobs: list[LogprobRecord]
    ends: bool
    specialist: Count | None


@dataclass(kw_only=True)
class SequenceRecord:
    prompt: Annotated[WithImages, Field(min_length=1)]
    settings: dict[str, Any]
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**64)]
    max_tokens: Count
    messages: list[Any]
    truncated_messages: Count
    shape: Annotated[Shape, AfterValidator(_checked_shape)]
    lead: Name
    prompts: dict[str, PromptTokens]
    exact: StrictBool
    system_tokens: Count = 0  # format 2 lacks this and the next
    message_ends: Tokens = ()
    routed: bool  # the team has a route function, which no file can hold
    segments: list[SegmentRecord]


@dataclass
class StateRecord:
    """Describes the KV state that follows the record in the file."""

    tokens: WithImages
    size_bytes: int
    crc32: int
    adapter: str = ""


@dataclass
class SavedRecord:
    origin: Annotated[Origin, AfterValidator(_checked_origin)]
    sequence: SequenceRecord
    state: StateRecord | None


_ADAPTER = TypeAdapter(SavedRecord)
_CONVERTED = {"settings", "messages", "routed", "segments"}
_COPIED = SequenceRecord.__annotations__.keys() - _CONVERTED  # the same in a `Sequence`


def encode(origin: Origin, sequence: Sequence, state: StateRecord | None) -> bytes:
    settings = sequence.settings
    record = SequenceRecord(
        settings=without_credentials(as_json(vars(settings))),
        messages=[message.as_dict() for message in sequence.messages],
        routed=bool(settings.cascade and settings.cascade.route),
        segments=list(map(_segment_record, sequence.segments)),
        **{name: getattr(sequence, name) for name in _COPIED},
    )
    plain = _ADAPTER.dump_python(SavedRecord(origin, record, state))
    return json.dumps(plain, separators=(",", ":")).encode()


def decode(encoded: bytes) -> tuple[Origin, Sequence, StateRecord | None]:
    saved = _ADAPTER.validate_python(json.loads(encoded))
    record = saved.sequence
    settings = Settings(**record.settings)
    if record.routed:
        settings = settings.updated({"cascade": record.settings["cascade"] | {"route": unsaved}})
    sequence = Sequence(
        settings=settings,
        messages=parse_messages(record.messages) if record.messages else (),
        **{name: getattr(record, name) for name in _COPIED},
    )
    for segment in record.segments:
        sequence.append(_segment(segment, segment.model if record.lead else ""))
    return saved.origin, sequence, saved.state


def _segment_record(segment: Segment) -> SegmentRecord:
    logprobs = list(map(_logprob_record, segment.logprobs))
    return SegmentRecord(
        segment.model, segment.tokens, segment.data, logprobs, segment.ends, segment.specialist
    )


def _segment(record: SegmentRecord, model: str) -> Segment:
    logprobs = tuple(_logprob(entry, model) for entry in record.logprobs)
    return Segment(model, record.tokens, record.data, logprobs, record.ends, record.specialist)


def _logprob_record(entry: Logprob) -> LogprobRecord:
    top = list(map(_logprob_record, entry.top))
    return LogprobRecord(entry.token, entry.piece, entry.logprob, top)


def _logprob(record: LogprobRecord, model: str = "") -> Logprob:
    top = tuple(map(_logprob, record.top))
    return Logprob(record.token, record.piece, record.logprob, top, model)
