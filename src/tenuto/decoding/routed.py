"""A user's rule says which model writes each token: with different tokenizers, each word."""

from collections.abc import Generator, Mapping
from numbers import Integral

from tenuto.core.errors import SettingsError
from tenuto.core.model import Logits
from tenuto.core.sequence import Segment, Sequence
from tenuto.core.team import Route, Step
from tenuto.decoding.decoder import Decoder, Need, Round
from tenuto.decoding.handover import starts_word


class RoutedDecoder:
    """`decoders` are by model name, smallest first. The last is used if another cannot go on."""

    def __init__(self, decoders: Mapping[str, Decoder], route: Route, *, by_word: bool) -> None:
        self.exact = all(decoder.exact for decoder in decoders.values())
        self._decoders, self._names = decoders, tuple(decoders)
        self._route, self._by_word = route, by_word

    def prepare(self, sequence: Sequence) -> None:
        for decoder in self._decoders.values():
            decoder.prepare(sequence)

    def round(self, sequence: Sequence) -> Round:
        written: dict[str, list[Segment]] = {}

        def write(name: str) -> Generator[Need, Logits, list[Segment]]:
            if name not in written:
                written[name] = yield from self._decoders[name].round(sequence)
            return written[name]

        last = sequence.segments[-1].model if sequence.segments else None
        if self._by_word and last is not None and last in self._decoders:
            following = yield from write(last)
            if following and following[0].tokens and not starts_word(sequence, following[0]):
                return following
        for proposal in (yield from write(self._names[0])):
            if chosen := (yield from write(self._ask(sequence, last, proposal))):
                return chosen
        return (yield from write(self._names[-1]))

    def _ask(self, sequence: Sequence, last: str | None, proposal: Segment) -> str:
        names, position = self._names, len(sequence.tokens) - len(sequence.prompt)
        proposed = proposal.data.decode(errors="replace")
        step = Step(names, sequence.text, position, last, proposed, proposal.confidence)
        try:
            choice = self._route(step)
        except Exception as error:
            raise SettingsError(f"The team's route raised {error!r:.200}. Correct it.") from error
        if isinstance(choice, Integral) and -len(names) <= int(choice) < len(names):
            return names[int(choice)]
        if isinstance(choice, str) and choice in names:
            return choice
        raise SettingsError(
            f"The team's route returned {choice!r:.80}. It must return one of {names}, or an index."
        )
