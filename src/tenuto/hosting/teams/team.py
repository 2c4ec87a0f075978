"""From one generation's settings and its host's models to its decoder."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial

from tenuto.core.errors import StorageError
from tenuto.core.sequence import Sequence
from tenuto.core.settings import Settings
from tenuto.core.team import Cascade, Step
from tenuto.decoding.cascade import CascadeDecoder
from tenuto.decoding.decoder import Decoder
from tenuto.decoding.handover import Handover
from tenuto.decoding.model import DecodingModel
from tenuto.decoding.plain import PlainDecoder
from tenuto.decoding.routed import RoutedDecoder
from tenuto.decoding.specialists import SpecialistDecoder
from tenuto.decoding.speculative import SpeculativeDecoder
from tenuto.hosting.fingerprint import foreign_drafter
from tenuto.hosting.host import Host
from tenuto.hosting.partners import Partners
from tenuto.hosting.running import RunningModel
from tenuto.hosting.seating import own_context
from tenuto.hosting.teams.prompts import Participant


class RunningTeam:
    """`lead` names the main model, or is "" for no team."""

    def __init__(
        self, host: Host, settings: Settings, partners: Partners, lead: str, context: int
    ) -> None:
        self._host, self._settings, self.partners, self._context = host, settings, partners, context
        with host.borrow():
            host.invite(partners)
            fingerprint = host.main.fingerprint if partners.named or host.auto_drafter else None
            main = host.main.writer
            self._main = replace(main, fingerprint=fingerprint, name=lead, own_context=context)
            self._writers = dict(self._named_writers())
            self._drafter = self._find_drafter()
        self._fingerprints: dict[str, Hashable] = {
            writer.name: writer.fingerprint for writer in (self._main, *self._writers.values())
        }

    def participants(self) -> Iterator[Participant]:
        """Those who read a prompt of their own."""
        cascade = self._settings.cascade
        routed = cascade.small if cascade and self._is_routed(cascade) else ()
        for reference in dict.fromkeys((*routed, *(s.model for s in self._settings.specialists))):
            part, writer = self.partners.named[reference], self._writers[reference]
            if writer.name != self._main.name and (member := self._host.member(part)):
                yield Participant(part.entry, member, writer, self._is_foreign(writer))

    def notices(self) -> Iterator[str]:
        settings, cascade = self._settings, self._settings.cascade
        if cascade and not cascade.route and self._is_routed(cascade):
            yield (
                "These models have different tokenizers, so they hand over whole words, and the "
                "large one checks nothing. Models of one family make a far better cascade."
            )
        if cascade and self._is_routed(cascade) and settings.draft not in ("auto", "off"):
            yield "This team chooses a model for each token, so it makes no drafts."
        if settings.preview and not self._previews():
            yield (
                "There will be little or no preview, since no smaller model writes ahead. "
                "Name one as draft."
            )

    def decoder_on(self, sequence: Sequence, host: Host) -> Decoder:
        """Ready for its first round, on this host or on one that has taken over."""
        if host is not self._host:
            moved = RunningTeam(host, self._settings, self.partners, self._main.name, self._context)
            return moved.decoder_on(sequence, host)
        with host.borrow():
            return self._decoder(sequence)

    def check(self, sequence: Sequence) -> None:
        """A restored generation's tokens must be those of the models that now have its names."""
        sizes = {w.name: w.vocabulary.size for w in (*self._writers.values(), self._main)}
        written = [(segment.model, segment.tokens) for segment in sequence.segments]
        numbers = (None, *range(len(self._settings.specialists)))
        if not all(segment.specialist in numbers for segment in sequence.segments) or not all(
            name in sizes and all(0 <= token < sizes[name] for token in tokens)
            for name, tokens in (*sequence.prompts.items(), *written)
        ):
            raise StorageError(
                "This generation has token ids that its models do not. "
                "Restore it with the models that made it."
            )

    def _decoder(self, sequence: Sequence) -> Decoder:
        settings = self._settings
        plain = self._general()
        decoder: Decoder = plain
        if settings.specialists:
            general = plain if isinstance(plain, RoutedDecoder) else self._handed(plain)
            writers = (self._writers[specialist.model] for specialist in settings.specialists)
            specialists = [self._handed(self._alone(writer)) for writer in writers]
            topics = self._host.topics(settings.specialists)
            decoder = SpecialistDecoder(general, specialists, topics, self._question(sequence))
        decoder.prepare(sequence)
        return decoder

    def _general(self) -> PlainDecoder | RoutedDecoder:
        if not (cascade := self._settings.cascade):
            return self._alone(self._main)
        tiers = [*(self._writers[reference] for reference in cascade.small), self._main]
        if self._is_routed(cascade):
            decoders = {writer.name: self._handed(PlainDecoder(writer)) for writer in tiers}
            route = cascade.route or partial(_by_confidence, cascade.threshold)
            return RoutedDecoder(decoders, route, by_word=any(map(self._is_foreign, tiers)))
        if cascade.threshold == 1:
            return self._alone(self._main, replace(tiers[0], assists=True))
        tiers[:-1] = [replace(tier, assists=_is_checked(cascade)) for tier in tiers[:-1]]
        decoder = self._alone(tiers[0])
        for writer in tiers[1:]:
            decoder = CascadeDecoder(writer, decoder, cascade)
        return decoder

    def _alone(self, writer: DecodingModel, drafter: DecodingModel | None = None) -> PlainDecoder:
        """`auto` guesses only where that can change nothing, and a wrong guess costs little."""
        mode, drafter = self._settings.draft, self._drafter or drafter
        if mode == "off" or (mode == "auto" and not (writer.exact and writer.rewinds)):
            return PlainDecoder(writer)
        fits = (
            drafter
            and drafter.fingerprint == writer.fingerprint
            and drafter.model is not writer.model
        )
        wanted = mode != "ngram" and not self._host.in_turn
        return SpeculativeDecoder(writer, drafter if fits and wanted else None)

    def _handed(self, decoder: PlainDecoder) -> Handover:
        return Handover(decoder, self._fingerprints)

    def _named_writers(self) -> Iterator[tuple[str, DecodingModel]]:
        """Two files may have one name, and then the second goes by its reference."""
        keys = {self._main.name: self._host.main.seat.part.key}
        for reference, part in self.partners.named.items():
            if member := self._host.member(part):
                is_own = keys.setdefault(part.entry.name, part.key) == part.key
                yield reference, self._writer(member, part.entry.name if is_own else reference)

    def _writer(self, member: RunningModel, name: str) -> DecodingModel:
        """Only a drafter may have fewer cells than its context asks for."""
        context = min(own_context(member.seat.header, self._context), member.model.capacity.cells)
        return replace(
            member.writer, fingerprint=member.fingerprint, name=name, own_context=context
        )

    def _find_drafter(self) -> DecodingModel | None:
        draft, auto_drafter = self._settings.draft, self._host.auto_drafter
        if draft == "auto" and auto_drafter:
            return replace(self._writer(auto_drafter, auto_drafter.name), assists=True)
        if draft not in self._settings.partners or not (writer := self._writers.get(draft)):
            return None
        if self._is_foreign(writer):
            raise foreign_drafter(writer.name)
        return replace(writer, assists=True)

    def _is_foreign(self, writer: DecodingModel) -> bool:
        return writer.fingerprint != self._main.fingerprint

    def _is_routed(self, cascade: Cascade) -> bool:
        foreign = (self._is_foreign(self._writers[reference]) for reference in cascade.small)
        return cascade.route is not None or any(foreign)

    def _previews(self) -> bool:
        if cascade := self._settings.cascade:
            return not self._is_routed(cascade) and _is_checked(cascade)
        return self._drafter is not None

    def _question(self, sequence: Sequence) -> str:
        asked = [message.content for message in sequence.messages if message.role == "user"]
        pieces = map(self._main.vocabulary.piece, sequence.prompt)
        return asked[-1] if asked else b"".join(pieces).decode(errors="ignore")


def _is_checked(cascade: Cascade) -> bool:
    return cascade.threshold > 0 and cascade.plausibility > 0


def _by_confidence(threshold: float, step: Step) -> int:
    sure = bool(step.proposal) and threshold <= step.confidence and threshold < 1
    return 0 if sure or threshold == 0 else -1
