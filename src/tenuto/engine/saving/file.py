"""The file of a saved generation.

    "TENUTOGN" | version: u32 | bytes of the record: u64 | its CRC-32: u32 | record | KV state

The record is JSON, and is all that a generation needs. The state only saves time, so it has a
checksum of its own, and losing it loses nothing else.
"""

import json
import os
import re
import struct
import zlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from tenuto.core import checks
from tenuto.core.errors import SettingsError, StorageError
from tenuto.core.events import Logprob
from tenuto.core.files import MALFORMED, StrPath, atomic_write, could_be_path, expand
from tenuto.core.messages import parse_messages, valid_text
from tenuto.core.model import State
from tenuto.core.options import LoadOptions
from tenuto.core.sequence import Segment, Sequence, Shape, Thinking
from tenuto.core.settings import Settings, json_schema
from tenuto.core.team import as_json
from tenuto.core.urls import all_public, public
from tenuto.engine.saving.grammar_check import check_grammar
from tenuto.engine.saving.origin import Origin
from tenuto.text.dialects import DIALECTS

VERSION = 3  # 2 had no `user`, `trigger`, `system_tokens` or `message_ends`; 1 no shape or teams

_MAGIC = b"TENUTOGN"
_HEAD = struct.Struct("<8sIQI")


@dataclass(frozen=True, slots=True)
class _StateRecord:
    offset: int
    tokens: tuple[int, ...]
    size_bytes: int
    crc32: int


@dataclass(frozen=True, slots=True)
class Saved:
    """A saved generation, without its KV state."""

    path: Path
    origin: Origin
    sequence: Sequence
    _state: _StateRecord | None

    @property
    def text(self) -> str:
        """The answer so far."""
        return self.sequence.text

    @property
    def has_state(self) -> bool:
        return self._state is not None

    def read_state(self) -> State | None:
        """None if there is none, or it is damaged."""
        if not (record := self._state):
            return None
        try:
            with self.path.open("rb") as file:
                if os.fstat(file.fileno()).st_size != record.offset + record.size_bytes:
                    return None
                file.seek(record.offset)
                data = file.read()
        except OSError:
            return None
        return State(record.tokens, data) if zlib.crc32(data) == record.crc32 else None


def write_saved(path: StrPath, origin: Origin, sequence: Sequence, state: State | None) -> None:
    """Atomically, and readable by this user alone."""
    origin = replace(origin, partners={public(k): v for k, v in origin.partners.items()})
    record = {"origin": asdict(origin), "sequence": _sequence_record(sequence), "state": None}
    if state:
        size_bytes, crc32 = len(state.data), zlib.crc32(state.data)
        record["state"] = {"tokens": state.tokens, "size_bytes": size_bytes, "crc32": crc32}
    encoded = json.dumps(record, separators=(",", ":")).encode()
    with atomic_write(path, private=True) as file:
        file.write(_HEAD.pack(_MAGIC, VERSION, len(encoded), zlib.crc32(encoded)) + encoded)
        file.write(state.data if state else b"")


def is_saved(start: bytes) -> bool:
    return start.startswith(_MAGIC)


def read_saved(path: StrPath) -> Saved:
    try:
        encoded = _read_record(path)
        record = json.loads(encoded)
        origin = _origin(record["origin"])
        if state := record["state"]:
            offset, tokens = _HEAD.size + len(encoded), _tokens(state["tokens"])
            state = _StateRecord(offset, tokens, int(state["size_bytes"]), int(state["crc32"]))
        return Saved(expand(path), origin, _sequence(record["sequence"]), state or None)
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (*MALFORMED, struct.error, re.error) as error:
        raise StorageError(f"{path} is damaged. Restore it from a backup, if any.") from error


def _read_record(path: StrPath) -> bytes:
    with expand(path).open("rb") as file:
        head = file.read(_HEAD.size)
        if not is_saved(head):
            raise StorageError(f"{path} is not a saved generation. Those come from `reply.save`.")
        _, version, size_bytes, crc32 = _HEAD.unpack(head)
        if version > VERSION:
            raise StorageError(
                f"{path} is in format {version}, and this Tenuto reads up to {VERSION}. Upgrade it."
            )
        encoded = file.read(min(size_bytes, os.fstat(file.fileno()).st_size))
    if zlib.crc32(encoded) != crc32:
        raise ValueError("the checksum is wrong")
    return encoded


def _origin(record: dict[str, Any]) -> Origin:
    origin = Origin(**record)
    context = checks.integer("context", origin.context, 2)
    LoadOptions(context, kernels=origin.kernels, cache_type=origin.cache_type)
    texts = (origin.name, origin.path, origin.sha256, origin.build, *origin.partners.values())
    if not all(isinstance(text, str) and could_be_path(text) for text in texts):
        raise ValueError("the origin is not text")
    return origin


def _sequence_record(sequence: Sequence) -> dict[str, Any]:
    settings = sequence.settings
    return {
        "prompt": sequence.prompt,
        "settings": _without_credentials(as_json(vars(settings))),
        "seed": sequence.seed,
        "max_tokens": sequence.max_tokens,
        "messages": [message.as_dict() for message in sequence.messages],
        "truncated_messages": sequence.truncated_messages,
        "shape": asdict(sequence.shape),
        "lead": sequence.lead,
        "prompts": dict(sequence.prompts),
        "exact": sequence.exact,
        "system_tokens": sequence.system_tokens,
        "message_ends": sequence.message_ends,
        "routed": bool(settings.cascade and settings.cascade.route),
        "segments": list(map(_segment_record, sequence.segments)),
    }


def _without_credentials(settings: dict[str, Any]) -> dict[str, Any]:
    """A model that has been pulled is found by its URL without them."""
    team = {name: settings[name] for name in ("draft", "cascade", "specialists")}
    return settings | dict(json.loads(all_public(json.dumps(team))))


def _sequence(record: dict[str, Any]) -> Sequence:
    settings = Settings(**record["settings"])
    if record.get("routed"):
        settings = settings.updated({"cascade": record["settings"]["cascade"] | {"route": unsaved}})
    sequence = Sequence(
        _prompt(record["prompt"]),
        settings,
        checks.integer("seed", record["seed"], 0, 2**64 - 1),
        checks.integer("max_tokens", record["max_tokens"], 0),
        parse_messages(record["messages"]) if record["messages"] else (),
        checks.integer("truncated_messages", record["truncated_messages"], 0),
        _shape(record["shape"]) if "shape" in record else Shape(),
        _text(record.get("lead", "")),
        {name: _prompt(prompt) for name, prompt in record.get("prompts", {}).items()},
        checks.flag("exact", record.get("exact", True)),
        checks.integer("system_tokens", record.get("system_tokens", 0), 0),
        _tokens(record.get("message_ends", [])),
    )
    for segment in record["segments"]:
        sequence.append(_segment(segment, in_team=bool(sequence.lead)))
    return sequence


def unsaved(_: object) -> NoReturn:
    """Stands for a team's `route`, since no file can hold a function."""
    raise SettingsError(
        "This generation's team has a route function, which is not saved. "
        "Give the team again: tenuto.restore(path, team)."
    )


def _segment_record(segment: Segment) -> list[Any]:
    logprobs = list(map(_logprob_record, segment.logprobs))
    data = segment.data.hex()
    return [segment.model, segment.tokens, data, logprobs, segment.ends, segment.specialist]


def _segment(record: list[Any], *, in_team: bool) -> Segment:
    model, tokens, data, logprobs, ends, *rest = record
    model = _text(model) if in_team else ""
    entries = tuple(replace(_logprob(entry), model=model) for entry in logprobs)
    specialist = checks.unless_unset("specialist", rest[0], checks.INT32_MAX) if rest else None
    return Segment(model, _tokens(tokens), bytes.fromhex(data), entries, bool(ends), specialist)


def _shape(record: dict[str, Any]) -> Shape:
    if record["dialect"] not in (None, *DIALECTS):
        raise ValueError("the dialect is unknown")
    thinking = record["thinking"] and Thinking(*record["thinking"])
    if thinking and not (_text(thinking.start) and _text(thinking.end)):
        raise ValueError("a tag is empty")
    if (grammar := record["grammar"]) is not None:
        check_grammar(grammar := _text(grammar))
    return Shape(
        grammar,
        re.compile(_text(record.get("trigger", "")).encode()).pattern.decode(),
        _text(record["prefill"]),
        thinking or None,
        record["dialect"],
        {name: json_schema(name, schema) for name, schema in record["tools"].items()},
        checks.flag("parallel", record["parallel"]),
        {int(token): _text(text) for token, text in record["spellings"].items()},
    )


def _logprob_record(entry: Logprob) -> list[Any]:
    return [entry.token, entry.piece.hex(), entry.logprob, list(map(_logprob_record, entry.top))]


def _logprob(record: list[Any]) -> Logprob:
    token, piece, logprob, top = record
    return Logprob(int(token), bytes.fromhex(piece), float(logprob), tuple(map(_logprob, top)))


def _tokens(values: list[Any]) -> tuple[int, ...]:
    if not all(type(value) is int and value >= 0 for value in values):
        raise ValueError("these are not token ids")
    return tuple(values)


def _prompt(values: list[Any]) -> tuple[int, ...]:
    if not values:
        raise ValueError("a prompt is empty")
    return _tokens(values)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("this is not text")
    return valid_text(value)
