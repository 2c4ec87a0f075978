"""From a generation's settings to its decoder, when several models take part."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from tenuto.core.errors import ContextOverflowError, TemplateError
from tenuto.core.events import ignore
from tenuto.core.messages import Message
from tenuto.core.sequence import Sequence, Shape
from tenuto.core.settings import Settings
from tenuto.core.team import Cascade, Step
from tenuto.decoding.cascade import CascadeDecoder
from tenuto.decoding.decoder import Decoder
from tenuto.decoding.handover import Handover
from tenuto.decoding.model import DecodingModel
from tenuto.decoding.plain import PlainDecoder
from tenuto.decoding.routed import RoutedDecoder
from tenuto.decoding.specialists import SpecialistDecoder
from tenuto.decoding.topics import Topics
from tenuto.engine.saving.origin import Origin
from tenuto.hosting.adapters import adapter_of
from tenuto.hosting.decoders import DecoderBuilder
from tenuto.hosting.host import Host
from tenuto.hosting.partners import Partners
from tenuto.hosting.running import RunningModel
from tenuto.hosting.teams import members
from tenuto.hosting.teams.fingerprint import fingerprint_of
from tenuto.memory.sizes import trained_context
from tenuto.store import ModelEntry
from tenuto.store.entry import StoredModel
from tenuto.text.choice import choose_template
from tenuto.text.prompt import Prompt, chat_prompt, completion_prompt


class TeamDecoderBuilder(DecoderBuilder):
    def __init__(
        self,
        host: Host,
        entry: ModelEntry,
        settings: Settings,
        context: int,
        lead: str,
        partners: Partners,
    ) -> None:
        """Loads the partners that the host lacks, and embeds the specialists' example texts."""
        super().__init__(host, entry, settings, context, lead)
        self._partners = partners
        with host.borrow():
            members.invite(host, partners)
            self._main = replace(
                self._writer(host.main, lead), own_context=context, adapter=self._adapter
            )
            self._writers = dict(self._named_writers())
            self._drafter = self._find_drafter()
            self._topics: Topics | None = None
            if settings.specialists and isinstance(host.embedder, members.TopicEmbedder):
                self._topics = host.embedder.topics(settings.specialists)
        self._fingerprints: dict[str, Hashable] = {
            writer.name: writer.fingerprint for writer in (self._main, *self._writers.values())
        }

    def own_prompts(
        self, prompt: Prompt, shape: Shape
    ) -> tuple[dict[str, tuple[int, ...]], list[str]]:
        """A model without one reads the main model's, or sits out if it has another tokenizer."""
        prompts, notices = {}, []
        for stored, writer in self._with_own_prompts():
            running, is_foreign = self._host.models[stored.key], self._is_foreign(writer)
            reason = "It has another tokenizer, and this request needs the main model's own tokens."
            try:
                if prompt.messages and _can_be_rewritten(prompt, shape):
                    prompts[writer.name] = _rewritten(prompt, stored.entry, running, writer.context)
                elif is_foreign and not prompt.messages:
                    text = self._text(prompt.tokens, errors="replace")
                    prompts[writer.name] = completion_prompt(text, running.vocabulary)
            except (ContextOverflowError, TemplateError) as error:
                reason = str(error)
            if is_foreign and writer.name not in prompts:
                notices.append(f"{writer.name} takes no part in this answer. {reason}")
        return prompts, notices

    def notices(self) -> Iterator[str]:
        settings, cascade = self._settings, self._settings.cascade
        if cascade and not cascade.route and self._is_routed(cascade):
            yield (
                "These models have different tokenizers, so they hand over whole words, and the "
                "large one checks nothing. Models of one family make a far better cascade."
            )
        if cascade and self._is_routed(cascade) and settings.draft not in ("auto", "off"):
            yield "This team chooses a model for each token, so it makes no drafts."
        yield from super().notices()

    def decoder_on(self, sequence: Sequence, host: Host) -> Decoder:
        if host is not self._host:
            moved = type(self)(
                host, self._entry, self._settings, self._context, self._lead, self._partners
            )
            return moved.decoder_on(sequence, host)
        with host.borrow():
            decoder = self._decoder(sequence)
            decoder.prepare(sequence)
        return decoder

    def origin_on(self, host: Host) -> Origin:
        """With the hashes of the other models that decide the text."""
        origin, partners, hashes = super().origin_on(host), self._partners, {}
        writers = {stored.key for stored in partners.writers}
        for reference, stored in partners.named.items():
            if stored.key in writers:
                model = host.models[stored.key]
                adapter = adapter_of(stored.entry, model.header)
                hashes[reference] = (adapter.sha256 if adapter else "") + model.files.sha256()
            elif stored == partners.embedder and host.embedder:
                hashes[reference] = host.embedder.files.sha256()
        return replace(origin, partners=hashes)

    def _vocabulary_sizes(self) -> Mapping[str, int]:
        return {w.name: w.vocabulary.size for w in (*self._writers.values(), self._main)}

    def _with_own_prompts(self) -> Iterator[tuple[StoredModel, DecodingModel]]:
        cascade = self._settings.cascade
        routed = cascade.small if cascade and self._is_routed(cascade) else ()
        for reference in dict.fromkeys((*routed, *(s.model for s in self._settings.specialists))):
            if (writer := self._writers[reference]).name != self._main.name:
                yield self._partners.named[reference], writer

    def _decoder(self, sequence: Sequence) -> Decoder:
        plain = self._general()
        if not self._topics:
            return plain
        general = plain if isinstance(plain, RoutedDecoder) else self._handed(plain)
        writers = (self._writers[specialist.model] for specialist in self._settings.specialists)
        specialists = [self._handed(self._alone(writer)) for writer in writers]
        asked = [message.content for message in sequence.messages if message.role == "user"]
        question = asked[-1] if asked else self._text(sequence.prompt, errors="ignore")
        return SpecialistDecoder(general, specialists, self._topics, question)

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
        """One writer, with the team's drafter if that suits it."""
        drafter = self._drafter or drafter
        fits = drafter and drafter.model is not writer.model and not self._host.plan.in_turn
        return self._solo(writer, drafter if fits else None)

    def _handed(self, decoder: PlainDecoder) -> Handover:
        return Handover(decoder, self._fingerprints)

    def _named_writers(self) -> Iterator[tuple[str, DecodingModel]]:
        """Two files may have one name, and then the second goes by its reference."""
        keys = {self._main.name: (self._host.main.stored.key, self._adapter)}
        for reference, stored in self._partners.named.items():
            if running := self._host.models.get(stored.key):
                key = stored.key, adapter_of(stored.entry, running.header)
                is_own = keys.setdefault(stored.entry.name, key) == key
                writer = self._writer(running, stored.entry.name if is_own else reference)
                yield reference, replace(writer, adapter=key[1])

    def _writer(self, running: RunningModel, name: str) -> DecodingModel:
        """Only a drafter may have fewer cells than its context asks for."""
        context = min(trained_context(running.header, self._context), running.model.capacity.cells)
        fingerprint = fingerprint_of(running.vocabulary)
        return replace(running.decoding, fingerprint=fingerprint, name=name, own_context=context)

    def _find_drafter(self) -> DecodingModel | None:
        draft, auto_drafter = self._settings.draft, self._host.auto_drafter
        if draft == "auto" and auto_drafter:
            return replace(self._writer(auto_drafter, auto_drafter.name), assists=True)
        if draft not in self._settings.partners or not (writer := self._writers.get(draft)):
            return None
        return replace(writer, assists=True)

    def _text(self, tokens: Iterable[int], errors: str) -> str:
        return b"".join(map(self._main.vocabulary.piece, tokens)).decode(errors=errors)

    def _is_foreign(self, writer: DecodingModel) -> bool:
        return writer.fingerprint != self._main.fingerprint

    def _is_routed(self, cascade: Cascade) -> bool:
        foreign = (self._is_foreign(self._writers[reference]) for reference in cascade.small)
        return cascade.route is not None or any(foreign)

    def _previews(self) -> bool:
        if cascade := self._settings.cascade:
            return not self._is_routed(cascade) and _is_checked(cascade)
        return self._drafter is not None


def _is_checked(cascade: Cascade) -> bool:
    return cascade.threshold > 0 and cascade.plausibility > 0


def _by_confidence(threshold: float, step: Step) -> int:
    sure = bool(step.proposal) and threshold <= step.confidence and threshold < 1
    return 0 if sure or threshold == 0 else -1


def _can_be_rewritten(prompt: Prompt, shape: Shape) -> bool:
    """Not if it depends on the main model's own tokens, tool-call format or thinking tags."""
    needs_tags = shape.thinking and (shape.thinking.begun or shape.grammar)
    return not (prompt.follows_tokens or shape.dialect or needs_tags)


def _rewritten(
    prompt: Prompt, entry: ModelEntry, model: RunningModel, context: int
) -> tuple[int, ...]:
    """A chat's prompt, written again with the template of another model than the main one."""
    messages = prompt.messages
    if entry.system and all(message.role != "system" for message in messages):
        messages = (Message("system", entry.system), *messages)
    return chat_prompt(
        messages,
        choose_template(entry, model.header.metadata, model.vocabulary, ignore),
        model.vocabulary,
        context=context,
        truncate=False,
        continue_final_message=prompt.is_open,
        think=False,
    ).tokens
