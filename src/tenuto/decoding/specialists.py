"""Specialists: at the start of each sentence or line, its topic decides who goes on."""

from collections.abc import Iterable
from dataclasses import replace

from tenuto.core.sequence import Segment, Sequence
from tenuto.decoding.decoder import Decoder, Round
from tenuto.decoding.handover import starts_word
from tenuto.decoding.topics import Topics

_ENDINGS = (b".", b"!", b"?", b":", b"\n")


class SpecialistDecoder:
    """`specialists` go by their numbers in `topics`."""

    def __init__(
        self, general: Decoder, specialists: Iterable[Decoder], topics: Topics, question: str
    ) -> None:
        self._decoders: dict[int | None, Decoder] = {None: general}
        self._decoders.update(enumerate(specialists))
        self._topics, self._question = topics, question
        self.exact = all(decoder.exact for decoder in self._decoders.values())

    def prepare(self, sequence: Sequence) -> None:
        for decoder in self._decoders.values():
            decoder.prepare(sequence)
        self._choose("", None)

    def round(self, sequence: Sequence) -> Round:
        """Only the next token tells whether a sentence is over, so the last writer proposes it."""
        draft = sequence.branch()
        current = draft.segments[-1].specialist if draft.segments else self._choose("", None)
        for segment in (yield from self._write(current, sequence)):
            if _starts_sentence(draft, segment):
                text = draft.text + ("\n" if segment.data.startswith(b"\n") else "")
                chosen = self._choose(text, draft.segments[-1].specialist)
                if chosen != segment.specialist:
                    for first in (yield from self._write(chosen, draft))[:1]:
                        draft.append(first)
                    break
            draft.append(segment)
        return draft.segments[len(sequence.segments) :]

    def _choose(self, text: str, current: int | None) -> int | None:
        return self._topics.choose(self._question, text, current)

    def _write(self, who: int | None, sequence: Sequence) -> Round:
        """The general model stands in for one that cannot read the conversation."""
        segments = yield from self._decoders[who].round(sequence)
        if segments or who is None:
            return [replace(segment, specialist=who) for segment in segments]
        return (yield from self._write(None, sequence))


def _starts_sentence(sequence: Sequence, segment: Segment) -> bool:
    if not (sequence.segments and starts_word(sequence, segment)):
        return False
    before = sequence.segments[-1].data
    return not before.isspace() and (before.endswith(_ENDINGS) or segment.data.startswith(b"\n"))
