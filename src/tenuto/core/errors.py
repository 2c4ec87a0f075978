"""Every failure that a user can act on. A message names the cause and the way out."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

_LEADING_NAME = re.compile(r"[a-z][a-z0-9_.]*(?=[ :])")


class TenutoError(Exception):
    """The base of all errors that Tenuto raises on purpose."""

    setting: str | None = None  # the one at fault, by its name in the library


class SettingsError(TenutoError, ValueError):
    """A setting, an option or a message has a value that cannot be used.

    A message about one setting begins with its name, as in "max_tokens must be ...". A server can
    then put the name that its client used in that place. For other messages, see `concerning`.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self.setting = found[0] if (found := _LEADING_NAME.match(str(self))) else None


class ModelNotFoundError(TenutoError):
    """A reference names no model."""


class DownloadError(TenutoError):
    """A model could not be fetched: no network, no access, or damaged on the way."""


class StorageError(TenutoError):
    """Something could not be read from or written to disk."""


class UnknownNameError(ModelNotFoundError):
    """Nor does the hub or the registry have a model of that name."""


class ModelFileError(TenutoError):
    """A file is not a whole, valid model."""


class UnsupportedModelError(TenutoError):
    """A model is valid, but of a kind that Tenuto cannot run or convert."""


class NotAModelError(UnsupportedModelError):
    """A file does another job than writing or embedding text, as a projector does."""


class IsAdapterError(NotAModelError):
    """What was given as a model is a LoRA adapter."""

    @classmethod
    def of(cls, name: object, base: str = "BASE") -> "IsAdapterError":
        return cls(
            f"{name} is a LoRA adapter, which changes a model and is not one. Give it with its "
            f"base: `tenuto run {base} --adapter ...`, adapter= in Python, or ADAPTER in a "
            "Modelfile."
        )


class TemplateError(TenutoError):
    """A chat template is invalid, exceeded its limits, or refused the conversation."""


class MemoryLimitError(TenutoError):
    """A model and its context do not fit in the memory allowed."""


class LimitError(TenutoError):
    """Too many generations are waiting, or paused."""


class ContextOverflowError(TenutoError):
    """A prompt leaves no room for an answer.

    With `at_least`, it was refused from its size, and `prompt_tokens` is only a lower bound.
    """

    def __init__(self, prompt_tokens: int, context: int, *, at_least: bool = False) -> None:
        super().__init__(prompt_tokens, context)
        self.prompt_tokens = prompt_tokens
        self.context = context
        self.at_least = at_least

    def __str__(self) -> str:
        count = f"at least {self.prompt_tokens}" if self.at_least else self.prompt_tokens
        return (
            f"The prompt has {count} tokens, and the context holds {self.context}, "
            "answer included. Shorten the prompt, or raise the context (--context, or context=)."
        )


class EngineError(TenutoError):
    """The engine could not go on with a generation."""


@contextmanager
def concerning(setting: str) -> Iterator[None]:
    """A block or a function in which every `SettingsError` is about `setting`, or a part of it."""
    try:
        yield
    except SettingsError as error:
        error.setting = setting
        raise
