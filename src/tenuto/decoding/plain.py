"""One model, one token a round."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from tenuto import sampling
from tenuto.decoding.decoder import Need, Round
from tenuto.model import Model
from tenuto.sequence import Segment, Sequence


@dataclass(frozen=True, slots=True)
class PlainDecoder:
    name: str
    model: Model
    piece: Callable[[int], bytes]
    end_tokens: Collection[int]
    exact: bool

    def round(self, sequence: Sequence) -> Round:
        logits = (yield Need(self.model, sequence.tokens))[0]
        token = sampling.choose(logits, sequence, self.end_tokens)
        if token in self.end_tokens:
            return Segment(self.name, (), b"", ends=True)
        settings = sequence.settings
        logprobs = (
            (sampling.logprob(logits, token, settings.top_logprobs, self.piece),)
            if settings.logprobs
            else ()
        )
        return Segment(self.name, (token,), self.piece(token), logprobs)
