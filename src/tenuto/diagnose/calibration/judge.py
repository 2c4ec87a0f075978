"""What a model thinks of a text that it may not have written."""

from collections.abc import Sequence as Items
from dataclasses import dataclass
from typing import Self

from tenuto.core.events import Logprob
from tenuto.core.sequence import Segment, Sequence
from tenuto.decoding import sampling
from tenuto.decoding.decoder import Round
from tenuto.decoding.model import DecodingModel
from tenuto.decoding.plain import PlainDecoder
from tenuto.hosting.decoders import DecoderBuilder


@dataclass(frozen=True, slots=True)
class Judgement:
    """Sums over the tokens of a text."""

    tokens: int
    first_choices: int
    logprob: float
    regret: float  # by how much the first choices' log-probabilities were higher

    @classmethod
    def of(cls, logprobs: Items[Logprob]) -> Self:
        regrets = [one.top[0].logprob - one.logprob for one in logprobs]
        logprob = sum(one.logprob for one in logprobs)
        return cls(len(regrets), regrets.count(0), logprob, sum(regrets))


class Dictation(DecoderBuilder):
    tokens: Items[int] = ()  # that the main model is made to write

    def _solo(self, writer: DecodingModel, drafter: DecodingModel | None = None) -> PlainDecoder:
        return _DictatedDecoder(writer, self.tokens)


class _DictatedDecoder(PlainDecoder):
    """Writes the given tokens, many to a step, each with its log-probability and the likeliest."""

    def __init__(self, writer: DecodingModel, tokens: Items[int]) -> None:
        super().__init__(writer)
        self._tokens = tokens

    def round(self, sequence: Sequence) -> Round:
        capacity, piece = self.writer.model.capacity, self.writer.vocabulary.piece
        count = min(sequence.tokens_left, capacity.step_rows, capacity.step_tokens)
        tokens = self._tokens[len(sequence.answer) :][:count]
        logits = yield self.writer.need(sequence, tokens[:-1])
        return [
            Segment("", (token,), piece(token), (sampling.logprob(row, token, 1, piece),))
            for row, token in zip(logits, tokens, strict=True)
        ]
