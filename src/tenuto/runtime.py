"""The public API: loads a model, wires it to an engine, and unloads it."""

import secrets
import weakref
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from numbers import Integral
from typing import Any, Self, Unpack

from tenuto.backend.llama import LlamaModel
from tenuto.backend.weights import Weights
from tenuto.decoding.plain import PlainDecoder
from tenuto.display import Display
from tenuto.engine.engine import Engine
from tenuto.engine.generation import Generation
from tenuto.engine.thread import EngineThread
from tenuto.errors import ContextOverflowError, SettingsError
from tenuto.events import Notice, PromptProgress, Report, ignore
from tenuto.files import StrPath
from tenuto.header import Header, read_header
from tenuto.loading import plan_load
from tenuto.messages import Message, parse_messages, valid_text
from tenuto.reply import Reply, Show
from tenuto.sequence import Sequence
from tenuto.settings import CacheType, Kernels, LoadOptions, Settings, SettingsChanges
from tenuto.store import ModelEntry, Store
from tenuto.text.prompt import Prompt, chat_prompt, completion_prompt
from tenuto.text.sandbox import SANDBOX
from tenuto.text.template import choose_template

_RECOMMENDED = {  # general.sampling.*
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}


def load(
    model: StrPath,
    *,
    template: StrPath | None = None,
    context: int | None = None,
    threads: int | None = None,
    memory_limit: int | str | None = None,
    kernels: Kernels = "auto",
    cache_type: CacheType = "f16",
    progress: bool | Report = True,
) -> "LoadedModel":
    """Loads a model by name, path or URL, and pulls it first if need be.

    `template` is a built-in's name, a file, or Jinja source. `progress` shows on standard error if
    that is a terminal; False is silent, and a function is given the `Progress` and `Notice` events.
    """
    options = LoadOptions(context, threads, memory_limit, kernels, cache_type)
    SANDBOX.warm_up()
    with _display(progress) as report:
        entry = Store().resolve(model, report)
        return LoadedModel(entry, options, template or entry.template, progress, report)


class LoadedModel:
    """One copy of a model's weights. Any number of threads and tasks may share it."""

    def __init__(
        self,
        entry: ModelEntry,
        options: LoadOptions,
        template: StrPath | None,
        progress: bool | Report,
        report: Report,
    ) -> None:
        header = read_header(entry.path)
        if options.context is None:
            options = replace(options, context=entry.context)
        plan = plan_load(header, options, report)
        self.name = entry.name
        self.path = entry.path
        self.system = entry.system
        self.defaults = _default_settings(header, entry)
        self.context = plan.capacity.context
        self.threads = plan.threads
        self.kernels = plan.placement.instruction_set or "stock"
        self.exact = plan.exact
        self._progress = progress

        with ExitStack() as owned:
            weights = owned.enter_context(closing(Weights(header, plan.placement, report)))
            self._vocabulary = vocabulary = weights.vocabulary
            self._template = choose_template(template, header.metadata, vocabulary, report)
            model = LlamaModel(weights, plan.capacity, plan.threads, options.cache_type)
            owned.callback(model.close)
            self._decoder = PlainDecoder(
                self.name, model, vocabulary.piece, vocabulary.end_tokens, self.exact
            )
            self._engine = Engine([model])
            self._thread = EngineThread(self._engine, owned.pop_all())
        self._close = weakref.finalize(self, self._thread.end)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the answers under way, and frees the memory. Finished replies stay readable."""
        self._close()

    def chat(
        self,
        messages: str | Iterable[Message | Mapping[str, Any]],
        *,
        system: str | None = None,
        truncate: bool = True,
        continue_final_message: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **changes: Unpack[SettingsChanges],
    ) -> Reply:
        """Starts the next answer of a conversation, and returns at once.

        If the conversation is too long, `truncate` leaves out its oldest turns, with a notice.
        """
        settings, conversation = self._settings(changes), parse_messages(messages)
        if system is None and all(message.role != "system" for message in conversation):
            system = self.system
        if system:
            conversation = (*parse_messages([{"role": "system", "content": system}]), *conversation)
        with self._thread.borrow():
            prompt = chat_prompt(
                conversation,
                self._template,
                self._vocabulary,
                context=self.context,
                max_tokens=settings.max_tokens,
                truncate=truncate,
                continue_final_message=continue_final_message,
                template_kwargs=chat_template_kwargs,
            )
        return self._start(prompt, settings)

    def complete(self, prompt: str | Iterable[int], **changes: Unpack[SettingsChanges]) -> Reply:
        """Starts to continue raw text or token ids, with no template, and returns at once."""
        settings = self._settings(changes)
        if isinstance(prompt, str):
            with self._thread.borrow():
                tokens = completion_prompt(prompt, self._vocabulary)
        elif not (tokens := self._token_ids(prompt, "The prompt")):
            raise SettingsError("The prompt is empty. Give some text or token ids.")
        if len(tokens) >= self.context:
            raise ContextOverflowError(len(tokens), self.context)
        return self._start(Prompt(tokens, ()), settings)

    def tokenize(self, text: str, *, markers: bool = False) -> list[int]:
        """Without a BOS. With `markers`, the spelling of a control token becomes that token."""
        with self._thread.borrow():
            return self._vocabulary.encode(valid_text(text), markers=markers)

    def detokenize(self, tokens: Iterable[int]) -> str:
        """The text of `tokens`. Control tokens have none."""
        with self._thread.borrow():
            pieces = map(self._vocabulary.piece, self._token_ids(tokens, "tokens"))
            return b"".join(pieces).decode(errors="replace")

    def _settings(self, changes: Mapping[str, Any]) -> Settings:
        settings = self.defaults.updated(changes)
        self._token_ids(settings.logit_bias, "logit_bias")
        return settings

    def _token_ids(self, values: object, name: str) -> tuple[int, ...]:
        size = self._vocabulary.size
        is_list = isinstance(values, Iterable) and not isinstance(values, bytes)
        tokens: list[Any] = list(values) if is_list else [None]  # type: ignore[call-overload]
        if not all(isinstance(token, Integral) and 0 <= int(token) < size for token in tokens):
            raise SettingsError(f"{name} must hold token ids from 0 to {size - 1}: {values!r:.80}.")
        return tuple(map(int, tokens))

    def _start(self, prompt: Prompt, settings: Settings) -> Reply:
        room = self.context - len(prompt.tokens)
        sequence = Sequence(
            prompt.tokens,
            settings,
            seed=secrets.randbits(32) if settings.seed is None else settings.seed,
            max_tokens=room if settings.max_tokens is None else min(settings.max_tokens, room),
            messages=prompt.messages,
            truncated_messages=prompt.truncated_messages,
        )
        generation = Generation()
        for text in prompt.notices:
            generation.emit(Notice(text))
        self._engine.submit(sequence, self._decoder, generation)
        # Through `self` in these functions, a reply keeps its model loaded.
        return Reply(
            generation, lambda: self._engine.cancel(generation), lambda: _display(self._progress)
        )


def _default_settings(header: Header, entry: ModelEntry) -> Settings:
    """Ollama's defaults, under the model's own recommendation, under its entry's parameters."""
    settings = Settings()
    for key, name in _RECOMMENDED.items():
        value = header.metadata.get(f"general.sampling.{key}")
        with suppress(SettingsError):  # a file's odd advice is no reason not to run it
            settings = settings.updated({name: round(value, 6) if type(value) is float else value})
    return settings.updated(entry.parameters)


def _display(progress: bool | Report) -> AbstractContextManager[Show]:
    if not callable(progress):
        return Display() if progress else nullcontext(ignore)
    return nullcontext(lambda event: None if isinstance(event, PromptProgress) else progress(event))
