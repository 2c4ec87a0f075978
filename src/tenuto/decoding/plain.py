"""One model, one token a round."""

from tenuto.core.sequence import Sequence
from tenuto.decoding.decoder import Round
from tenuto.decoding.model import DecodingModel


class PlainDecoder:
    def __init__(self, writer: DecodingModel) -> None:
        self.writer = writer
        self.exact = writer.exact

    def prepare(self, sequence: Sequence) -> None:
        self.writer.grammars.mask(sequence)

    def round(self, sequence: Sequence) -> Round:
        logits = yield self.writer.need(sequence)
        return [self.writer.write(logits[0], sequence)]
