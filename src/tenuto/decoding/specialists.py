"""Specialists: at the start of each sentence or line, its topic decides which model goes on."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from tenuto.core.sequence import Segment, Sequence
from tenuto.decoding.decoder import Decoder, Round
from tenuto.decoding.handover import starts_word
from tenuto.decoding.topics import Topics

_ENDINGS = (b".", b"!", b"?", b":", b"\n")


class SpecialistDecoder:
    """`specialists` are in the order of the indices that `topics` returns."""

    def __init__(
        self, general: Decoder, specialists: Iterable[Decoder], topics: Topics, question: str
    ) -> None:
        self._decoders: dict[int | None, Decoder] = {None: general}
        self._decoders.update(enumerate(specialists))
        self._choose = partial(topics.choose, question)
        self.exact = all(decoder.exact for decoder in self._decoders.values())

    def prepare(self, sequence: Sequence) -> None:
        for decoder in self._decoders.values():
            decoder.prepare(sequence)
        self._choose("", None)

    def round(self, sequence: Sequence) -> Round:
        """Only the next token tells whether a sentence is over, so the last writer proposes it."""
        branch = sequence.branch()
        current = branch.segments[-1].specialist if branch.segments else self._choose("", None)
        for segment in (yield from self._write(current, sequence)):
            if _starts_sentence(branch, segment):
                text = branch.text + ("\n" if segment.data.startswith(b"\n") else "")
                chosen = self._choose(text, branch.segments[-1].specialist)
                if chosen != segment.specialist:
                    for first in (yield from self._write(chosen, branch))[:1]:
                        branch.append(first)
                    break
            branch.append(segment)
        return branch.segments[len(sequence.segments) :]

    def _write(self, specialist: int | None, sequence: Sequence) -> Round:
        """Falls back to the general model if the specialist cannot read the conversation."""
        segments = yield from self._decoders[specialist].round(sequence)
        if segments or specialist is None:
            return [replace(segment, specialist=specialist) for segment in segments]
        return (yield from self._write(None, sequence))


def _starts_sentence(sequence: Sequence, segment: Segment) -> bool:
    if not (sequence.segments and starts_word(sequence, segment)):
        return False
    before = sequence.segments[-1].data
    return not before.isspace() and (before.endswith(_ENDINGS) or segment.data.startswith(b"\n"))
