"""One model, one token a round."""

from tenuto import sampling
from tenuto.decoding.decoder import Need, Round
from tenuto.decoding.grammar import Grammars, Vocabulary
from tenuto.model import Model
from tenuto.sequence import Segment, Sequence


class PlainDecoder:
    def __init__(self, name: str, model: Model, vocabulary: Vocabulary, exact: bool) -> None:
        self.exact = exact
        self._name = name
        self._model = model
        self._piece = vocabulary.piece
        self._end_tokens = vocabulary.end_tokens
        self._grammars = Grammars(vocabulary)

    def prepare(self, sequence: Sequence) -> None:
        self._grammars.mask(sequence)

    def round(self, sequence: Sequence) -> Round:
        logits = (yield Need(self._model, sequence.tokens))[0]
        mask = self._grammars.mask(sequence)
        allowed = mask.allowed(sequence.answer) if mask else None
        token = sampling.choose(logits, sequence, self._end_tokens, allowed)
        if token in self._end_tokens:
            return Segment(self._name, (), b"", ends=True)
        settings = sequence.settings
        logprobs = (
            (sampling.logprob(logits, token, settings.top_logprobs, self._piece),)
            if settings.logprobs
            else ()
        )
        data = sequence.shape.spellings.get(token, "").encode() or self._piece(token)
        ends = mask is not None and mask.is_complete([*sequence.answer, token])
        return Segment(self._name, (token,), data, logprobs, ends)
