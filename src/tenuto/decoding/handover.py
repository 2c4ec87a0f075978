"""Lets a model go on with an answer that others have begun, whatever their tokenizers.

It reads its own prompt, and then the answer: the tokens that mean the same to it as they are, and
the text of the others as it would have tokenized it.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from itertools import groupby

from tenuto.core.sequence import Segment, Sequence
from tenuto.decoding.decoder import Round
from tenuto.decoding.plain import PlainDecoder


class Handover:
    """For one generation. `fingerprints` identify each team member's tokenizer, by model name."""

    def __init__(self, decoder: PlainDecoder, fingerprints: Mapping[str, Hashable]) -> None:
        self.exact = decoder.exact
        self.writer = decoder.writer
        self._decoder, self._fingerprints = decoder, fingerprints
        self._committed: Sequence | None = None  # the view of the first `_count` segments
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
        return self.writer.name in sequence.prompts or self._shares_tokenizer(sequence.lead)

    def _view(self, sequence: Sequence) -> Sequence:
        """`sequence` in this model's tokens. Committed segments are converted only once, except
        for a last run in another tokenizer, which may still grow."""
        root, segments = sequence.root or sequence, sequence.segments
        if not (self._committed and self._committed.root is root):
            self._committed, self._count = self._beginning(root), 0
        ends = range(len(root.segments), self._count, -1)
        end = next((n for n in ends if self._shares_tokenizer(segments[n - 1].model)), self._count)
        self._read(self._committed, segments[self._count : end])
        self._count = end

        view = self._committed.copy()
        self._read(view, segments[end:])
        longest = min(len(view.tokens) + sequence.tokens_left, self.writer.context)
        view.max_tokens = longest - len(view.prompt)
        return view

    def _beginning(self, root: Sequence) -> Sequence:
        view = replace(root, prompt=root.prompts.get(self.writer.name, root.prompt))
        view.root = root
        if not self._shares_tokenizer(root.lead):  # these two are in the main model's token ids
            view.shape = replace(view.shape, spellings={})
            view.settings = replace(view.settings, logit_bias={})
        return view

    def _read(self, view: Sequence, segments: list[Segment]) -> None:
        for shared, run in groupby(segments, lambda one: self._shares_tokenizer(one.model)):
            if shared:
                for segment in run:
                    view.append(segment)
            else:
                data = b"".join(segment.data for segment in run)
                tokens = self.writer.vocabulary.encode_continuation(data.decode(errors="replace"))
                view.append(Segment(self.writer.name, tuple(tokens), data))

    def _shares_tokenizer(self, name: str) -> bool:
        return self._fingerprints[name] == self.writer.fingerprint


def starts_word(sequence: Sequence, segment: Segment) -> bool:
    """Whether every tokenizer would start a token where `segment` does. They put a space with the
    word after it, and some put a line's end with the mark before it."""
    before = sequence.segments[-1].data if sequence.segments else b"\n"
    return before.endswith(b"\n") != segment.data[:1].isspace() and not before.endswith(b" ")
