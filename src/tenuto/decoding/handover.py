"""Lets a model go on with an answer that others have begun, whatever their tokenizers.

It reads its own prompt, and then the answer: the tokens that mean the same to it as they are, and
the text of the others as it would have tokenized it.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from itertools import groupby

from tenuto.core.sequence import Segment, Sequence
from tenuto.decoding.decoder import Round
from tenuto.decoding.plain import PlainDecoder


class Handover:
    """`fingerprints` are those of all the team's writers, by name. It serves one generation."""

    def __init__(self, decoder: PlainDecoder, fingerprints: Mapping[str, Hashable]) -> None:
        self.exact = decoder.exact
        self.writer = decoder.writer
        self._decoder, self._fingerprints = decoder, fingerprints
        self._settled: Sequence | None = None  # the view of the first `_count` segments
        self._count = 0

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
        """Committed segments are read once, but for others' last words, which may yet grow."""
        trunk, segments = sequence.trunk or sequence, sequence.segments
        if not (self._settled and self._settled.trunk is trunk):
            self._settled, self._count = self._beginning(trunk), 0
        ends = range(len(trunk.segments), self._count, -1)
        end = next((n for n in ends if self._understands(segments[n - 1].model)), self._count)
        self._read(self._settled, segments[self._count : end])
        self._count = end

        view = self._settled.copy()
        self._read(view, segments[end:])
        longest = min(len(view.tokens) + sequence.tokens_left, self.writer.context)
        view.max_tokens = longest - len(view.prompt)
        return view

    def _beginning(self, trunk: Sequence) -> Sequence:
        view = replace(trunk, prompt=trunk.prompts.get(self.writer.name, trunk.prompt))
        view.trunk = trunk
        if not self._understands(trunk.lead):  # these two are in the main model's token ids
            view.shape = replace(view.shape, spellings={})
            view.settings = replace(view.settings, logit_bias={})
        return view

    def _read(self, view: Sequence, segments: list[Segment]) -> None:
        for understood, run in groupby(segments, lambda one: self._understands(one.model)):
            for segment in run if understood else [self._translated(run)]:
                view.append(segment)

    def _understands(self, name: str) -> bool:
        return self._fingerprints[name] == self.writer.fingerprint

    def _translated(self, run: Iterable[Segment]) -> Segment:
        data = b"".join(segment.data for segment in run)
        tokens = self.writer.vocabulary.encode_continuation(data.decode(errors="replace"))
        return Segment(self.writer.name, tuple(tokens), data)


def starts_word(sequence: Sequence, segment: Segment) -> bool:
    """Whether every tokenizer would start a token where `segment` does. They put a space with the
    word after it, and some put a line's end with the mark before it."""
    before = sequence.segments[-1].data if sequence.segments else b"\n"
    return before.endswith(b"\n") != segment.data[:1].isspace() and not before.endswith(b" ")
