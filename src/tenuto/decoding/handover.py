"""Lets a model go on with an answer that others have begun, whatever their tokenizers.

It reads its own prompt, and then the answer: the tokens that mean the same to it as they are, and
the text of the others as it would have tokenized it.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from itertools import groupby

from tenuto.decoding.decoder import Round
from tenuto.decoding.plain import PlainDecoder
from tenuto.sequence import Segment, Sequence


class Handover:
    """`alphabets` are those of all the team's writers, by name."""

    def __init__(self, decoder: PlainDecoder, alphabets: Mapping[str, Hashable]) -> None:
        self.exact = decoder.exact
        self.writer = decoder.writer
        self._decoder, self._alphabets = decoder, alphabets
        self._translations: dict[bytes, Segment] = {}  # of the latest view

    def prepare(self, sequence: Sequence) -> None:
        if self._has_prompt(sequence):
            self._decoder.prepare(self._view(sequence))

    def round(self, sequence: Sequence) -> Round:
        if not self._has_prompt(sequence):
            return []
        view = self._view(sequence)
        if view.tokens_left <= 0 or not self.writer.can_read(view):
            return []
        return (yield from self._decoder.round(view))

    def _has_prompt(self, sequence: Sequence) -> bool:
        return self.writer.name in sequence.prompts or self._understands(sequence.lead)

    def _view(self, sequence: Sequence) -> Sequence:
        writer = self.writer
        view = replace(sequence, prompt=sequence.prompts.get(writer.name, sequence.prompt))
        view.trunk = sequence.trunk or sequence
        if not self._understands(sequence.lead):  # these two are in the main model's token ids
            view.shape = replace(view.shape, spellings={})
            if view.settings.logit_bias:
                view.settings = replace(view.settings, logit_bias={})
        known, self._translations = self._translations, {}
        for understood, run in groupby(sequence.segments, lambda s: self._understands(s.model)):
            for segment in run if understood else [self._translated(run, known)]:
                view.append(segment)
        room = writer.context - len(view.prompt)
        view.max_tokens = min(len(view.answer) + sequence.tokens_left, room)
        return view

    def _understands(self, name: str) -> bool:
        return self._alphabets[name] == self.writer.alphabet

    def _translated(self, run: Iterable[Segment], known: dict[bytes, Segment]) -> Segment:
        data = b"".join(segment.data for segment in run)
        if data not in known:
            tokens = self.writer.vocabulary.encode_continuation(data.decode(errors="replace"))
            known[data] = Segment(self.writer.name, tuple(tokens), data)
        return self._translations.setdefault(data, known[data])


def starts_word(sequence: Sequence, segment: Segment) -> bool:
    """Whether every tokenizer would start a token where `segment` does. They put a space with the
    word after it, and some put a line's end with the mark before it."""
    before = sequence.segments[-1].data if sequence.segments else b"\n"
    return before.endswith(b"\n") != segment.data[:1].isspace() and not before.endswith(b" ")
