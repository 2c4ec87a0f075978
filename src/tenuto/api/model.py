"""A loaded model as its users see it: where generations start."""

import secrets
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cache, partial
from numbers import Integral
from pathlib import Path
from typing import Any, Unpack

from tenuto.api.control import Control
from tenuto.api.reply import Reply, showing
from tenuto.core.errors import ContextOverflowError, SettingsError, TenutoError
from tenuto.core.events import Notice, Report, Stats
from tenuto.core.files import StrPath
from tenuto.core.image_tokens import tiles_in
from tenuto.core.messages import Message, Messages, parse_messages, valid_text
from tenuto.core.model import State
from tenuto.core.sequence import Sequence, Shape
from tenuto.core.settings import Settings, SettingsChanges
from tenuto.core.team import unsaved
from tenuto.engine.generation import Generation
from tenuto.engine.saving import paused_store
from tenuto.engine.saving.file import Saved, read_saved
from tenuto.formats.header import Header
from tenuto.hosting.decoders import DecoderBuilder
from tenuto.hosting.host import Host
from tenuto.hosting.images import ImageEncoder, PromptImages
from tenuto.hosting.partners import Find, anchored, partners_of
from tenuto.hosting.teams.decoders import TeamDecoderBuilder
from tenuto.memory.encoder import projector_file
from tenuto.store import ModelEntry
from tenuto.text.infill import infill_prompt
from tenuto.text.markup import markup_of
from tenuto.text.prompt import Prompt, chat_prompt, completion_prompt, following
from tenuto.text.shape import shape_of
from tenuto.text.template import Template
from tenuto.text.tools import parse_offer
from tenuto.text.truncation import prompt_budget

_MOST_COUNTED = 2**18  # tokens, since counting is not free
_RECOMMENDED = {  # general.sampling.*
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}


class LoadedModel(AbstractContextManager["LoadedModel"]):
    """One copy of a model's weights. Any number of threads and tasks may share it."""

    def __init__(
        self,
        host: Host,
        template: Template,
        progress: bool | Report,
        find: Find,
        entry: ModelEntry | None = None,
        context: int | None = None,
        *,
        held: bool = False,
        opens_files: bool = False,
    ) -> None:
        """A host can serve any `entry` that has its weights, and other contexts than its own.
        `find` gives the other models that settings name. `held`: its generations compute nothing
        until a phrase is asked for. `opens_files`: a message's image may be a path."""
        entry = entry or host.entry
        self.name = entry.name
        self.path = entry.path
        self.system = entry.system
        self.recommended = _recommended(host.header) | dict(entry.parameters)
        self.defaults = anchored(Settings().updated(self.recommended))
        self.context = context or host.plan.context
        self.threads = host.threads
        self.kernels = host.plan.main.placement.instruction_set or "stock"
        self.exact = all(writer.planned.exact for writer in host.writers)
        self._host = host
        self._find = cache(find)
        self._lead = (self.defaults.partners and entry.parent) or entry.name
        self._examples = parse_messages(entry.messages) if entry.messages else ()
        self._vocabulary = host.vocabulary
        self._template = template
        self._progress = progress
        self._held, self._opens_files, self._entry = held, opens_files, entry
        self._projector = projector_file(entry.projector, host.header)

    @property
    def can_see(self) -> bool:
        return self._projector is not None

    @property
    def can_think(self) -> bool:
        return markup_of(self._template).thinking is not None

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the answers under way, but for those paused to disk, and frees the memory."""
        self._host.close()

    def chat(
        self,
        messages: Messages,
        *,
        system: str | None = None,
        truncate: bool = True,
        continue_final_message: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Iterable[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        think: bool | str | None = None,
        after: Iterable[int] = (),
        template: str | None = None,
        **changes: Unpack[SettingsChanges],
    ) -> Reply:
        """Starts the next answer of a conversation, and returns at once.

        If the conversation is too long, `truncate` leaves out its oldest turns, with a notice.
        `after` are token ids that come before it, as Ollama's `context` does. `template` is the
        source of one, in Jinja or Go, for this answer alone.
        """
        settings, images = self._settings(changes), self._images()
        conversation = parse_messages(messages, opens_files=self._opens_files)
        offer = parse_offer(tools, tool_choice, parallel_tool_calls)
        earlier = self._token_ids(after, "The earlier context")
        own = template and Template(valid_text(template), "The template", is_from_request=True)
        with self._host.borrow():
            prompt = chat_prompt(
                self._introduced(conversation, system),
                own or self._template,
                self._vocabulary,
                context=self.context,
                max_tokens=settings.max_tokens,
                truncate=truncate,
                continue_final_message=continue_final_message,
                template_kwargs=chat_template_kwargs,
                offer=offer,
                think=think,
                image_tokens=images.tokens if images else None,
            )
            markers = self._vocabulary.markers
        if earlier:
            budget = prompt_budget(self.context, settings.max_tokens) if truncate else None
            bos = prompt.tokens[:1] if self._vocabulary.wants_bos else ()
            prompt = following(earlier, prompt, bos, self.context, budget)
        shape, notices = shape_of(prompt, markers, settings.format, offer, think is not False)
        prompt = replace(
            prompt, notices=(*prompt.notices, *(() if offer is None else offer.notices), *notices)
        )
        return self._start(prompt, settings, shape, images)

    def prepare(self, messages: Messages, **options: Any) -> Reply:
        """Reads a conversation ahead, and returns at once. Its last message may be unfinished.

        Give it the keywords that `chat` will get. It goes on even if its reply is dropped.
        """
        options["max_tokens"] = 0
        return self.chat(messages, **options).detached()

    def count_tokens(
        self,
        messages: Messages,
        *,
        system: str | None = None,
        tools: Iterable[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        think: bool | str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> int:
        """Of the prompt that `chat` would read, even if that is too long for the context."""
        images = self._images()
        with self._host.borrow():
            prompt = chat_prompt(
                self._introduced(parse_messages(messages, opens_files=self._opens_files), system),
                self._template,
                self._vocabulary,
                context=max(2 * self.context, _MOST_COUNTED),
                truncate=False,
                template_kwargs=chat_template_kwargs,
                offer=parse_offer(tools, tool_choice),
                think=think,
                image_tokens=images.tokens if images else None,
            )
        return len(prompt.tokens)

    def complete(
        self,
        prompt: str | Iterable[int],
        *,
        suffix: str | None = None,
        files: Mapping[str, str] | None = None,
        **changes: Unpack[SettingsChanges],
    ) -> Reply:
        """Starts to continue raw text or token ids, with no template, and returns at once.

        With a `suffix`, it writes what lies between the two. `files` are others that may help.
        """
        settings = self._settings(changes)
        with self._host.borrow():
            if suffix is not None or files:
                parts: tuple[Any, Any, Any] = prompt, suffix or "", files or {}
                raw = infill_prompt(*parts, self._vocabulary, self._vocabulary.infill, self.context)
            elif isinstance(prompt, str):
                raw = Prompt(completion_prompt(prompt, self._vocabulary, self.context), ())
            else:
                raw = Prompt(self._token_ids(prompt, "The prompt"), ())
        if not raw.tokens:
            raise SettingsError("The prompt is empty. Give some text or token ids.")
        if len(raw.tokens) >= self.context:
            raise ContextOverflowError(len(raw.tokens), self.context)
        shape, notices = shape_of(raw, {}, settings.format)
        return self._start(replace(raw, notices=tuple(notices)), settings, shape)

    def restore(self, path: StrPath) -> Reply:
        """Goes on with a saved generation, which must have been made with these weights."""
        return self._restore(read_saved(path))

    def stats(self) -> Stats:
        """Waits for the end of the current step."""
        return self._host.engine.call(self._host.engine.stats).result()

    def tokenize(self, text: str, *, markers: bool = False, bos: bool = False) -> list[int]:
        """With `markers`, the spelling of a control token becomes that token. With `bos`, it
        starts as this model's prompts do."""
        first = self._vocabulary.bos if bos and self._vocabulary.wants_bos else None
        with self._host.borrow():
            tokens = self._vocabulary.encode(valid_text(text), markers=markers)
        return tokens if first is None else [first, *tokens]

    def pieces(self, tokens: Iterable[int]) -> list[bytes]:
        """Each token's bytes, or a control token's spelling."""
        with self._host.borrow():
            own, checked = self._vocabulary, self._token_ids(tokens, "tokens")
            return [own.piece(token) or own.spelling(token).encode() for token in checked]

    def detokenize(self, tokens: Iterable[int]) -> str:
        """The text of `tokens`. Control tokens have none."""
        with self._host.borrow():
            pieces = map(self._vocabulary.piece, self._token_ids(tokens, "tokens"))
            return b"".join(pieces).decode(errors="replace")

    def _check_defaults(self) -> None:
        """Raises now what the first request would."""
        self._builder(self.defaults, self._lead)

    def _introduced(self, given: tuple[Message, ...], system: str | None) -> tuple[Message, ...]:
        """The system prompt comes first, and then the examples that the model was created with."""
        if system is None and all(message.role != "system" for message in given):
            system = self.system
        start = next((n for n, message in enumerate(given) if message.role != "system"), len(given))
        opening = (Message("system", system),) if system else ()
        return (*opening, *given[:start], *self._examples, *given[start:])

    def _images(self) -> PromptImages | None:
        return PromptImages(partial(self._encoder, self._projector)) if self._projector else None

    def _encoder(self, projector: Path) -> ImageEncoder:
        with showing(self._progress) as report:
            return self._host.image_encoder(projector, report)

    def _settings(self, changes: Mapping[str, Any]) -> Settings:
        settings = anchored(self.defaults.updated(changes))
        self._token_ids(settings.logit_bias, "logit_bias")
        return settings

    def _token_ids(self, values: object, name: str) -> tuple[int, ...]:
        size = self._vocabulary.size
        is_list = isinstance(values, Iterable) and not isinstance(values, bytes)
        tokens: list[Any] = list(values) if is_list else [None]  # type: ignore[call-overload]
        are_whole = all(issubclass(kind, Integral) for kind in set(map(type, tokens)))
        if not (are_whole and 0 <= min(tokens, default=0) <= max(tokens, default=0) < size):
            raise SettingsError(f"{name} must hold token ids from 0 to {size - 1}: {values!r:.80}.")
        return tuple(map(int, tokens))

    def _start(
        self, prompt: Prompt, settings: Settings, shape: Shape, images: PromptImages | None = None
    ) -> Reply:
        tiles = list(tiles_in(prompt.tokens))
        if tiles and settings.partners:
            settings = replace(settings, draft="auto", cascade=None, specialists=())
            alone = f"{self._lead} answers alone, since only a team's main model reads images."
            prompt = replace(prompt, notices=(*prompt.notices, alone))
        lead = self._lead if settings.partners else ""
        builder = self._builder(settings, lead, alone=bool(tiles))
        builder.images = images
        with self._host.borrow():
            prompts, absences = builder.own_prompts(prompt, shape)
            markers = set(self._vocabulary.markers.values())
        room = self.context - len(prompt.tokens)
        ends = [n for n, token in enumerate(prompt.tokens, 1) if token in markers]
        sequence = Sequence(
            prompt.tokens,
            settings,
            seed=secrets.randbits(32) if settings.seed is None else settings.seed,
            max_tokens=room if settings.max_tokens is None else min(settings.max_tokens, room),
            messages=prompt.messages,
            truncated_messages=prompt.truncated_messages,
            shape=shape,
            lead=lead,
            prompts=prompts,
            system_tokens=prompt.system_tokens,
            message_ends=tuple(sorted(ends + [tile.stop for tile in tiles])),
            lasting_tokens=prompt.lasting_tokens,
        )
        generation = Generation()
        for text in (*prompt.notices, *builder.notices(), *absences):
            generation.emit(Notice(text))
        return self._submit(builder, sequence, generation)

    def _restore(self, saved: Saved) -> Reply:
        host, sequence, generation = self._host, saved.sequence, Generation()
        own = self._builder(Settings(), "", alone=True).origin_on(host)
        replace(saved.origin, partners={}).check_weights(own)  # before any partner is fetched
        text = list(sequence.prompt)
        for tile in reversed(list(tiles_in(text))):  # the decoder checks those
            del text[tile.start : tile.stop]
        self._token_ids(
            [*text, *sequence.prompt[-1:], *sequence.settings.logit_bias], str(saved.path)
        )
        if len(sequence.tokens) > self.context:
            raise ContextOverflowError(len(sequence.tokens), self.context)
        sequence.max_tokens = min(sequence.max_tokens, self.context - len(sequence.prompt))
        sequence.settings = self._with_drafter(self._with_route(sequence.settings))
        builder = self._builder(sequence.settings, sequence.lead, alone=min(sequence.prompt) < 0)
        builder.check(sequence)
        saved.origin.check_weights(origin := builder.origin_on(host))
        sequence.exact &= saved.origin.computes_like(origin)
        state = paused_store.usable_state(saved, origin, generation.emit)
        path = saved.path if saved.path.parent == paused_store.folder() else None
        return self._submit(builder, sequence, generation, state, path)

    def _with_drafter(self, settings: Settings) -> Settings:
        """A drafter changes no text, so a saved generation goes on without one that is gone."""
        if settings.draft in settings.partners:
            try:
                self._find(settings.draft)
            except TenutoError:
                return replace(settings, draft="auto")
        return settings

    def _with_route(self, settings: Settings) -> Settings:
        """A saved team's route function can only be this team's."""
        if not (settings.cascade and settings.cascade.route):
            return settings
        route = (self.defaults.cascade and self.defaults.cascade.route) or unsaved(None)
        return replace(settings, cascade=replace(settings.cascade, route=route))

    def _builder(self, settings: Settings, lead: str, *, alone: bool = False) -> DecoderBuilder:
        host, entry, partners = self._host, self._entry, partners_of(settings, self._find)
        if not alone and (partners.named or host.auto_drafter):
            return TeamDecoderBuilder(host, entry, settings, self.context, lead, partners)
        return DecoderBuilder(host, entry, settings, self.context, lead)

    def _submit(
        self,
        builder: DecoderBuilder,
        sequence: Sequence,
        generation: Generation,
        state: State | None = None,
        path: Path | None = None,
    ) -> Reply:
        """`path` is the paused file that it was restored from, if any."""
        control = Control(self._host, builder, sequence, generation, state, path, held=self._held)
        return Reply(control, partial(showing, self._progress))


def _recommended(header: Header) -> dict[str, Any]:
    """A file's odd advice is no reason not to run it."""
    advice = {}
    for key, name in _RECOMMENDED.items():
        if (value := header.metadata.get(f"general.sampling.{key}")) is not None:
            with suppress(SettingsError):
                Settings().updated({name: value})
                advice[name] = round(value, 6)
    return advice
