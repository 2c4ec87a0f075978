"""What each dialect provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from tenuto.text.lark import Lark

Schemas: TypeAlias = Mapping[str, Mapping[str, Any]]  # each tool's parameters, by its name


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Dialect(ABC):
    name: str
    clues: tuple[str, ...]  # all are in the source of a template that speaks it
    openers: tuple[str, ...]  # a call starts with one of these
    markers: tuple[str, ...]  # what a vocabulary may have as control tokens
    closer = ""  # ends a call that is whole without it
    follows_prose = True  # whether a call may come after other text

    @abstractmethod
    def read(self, text: str, tools: Schemas) -> tuple[list[Call], int]:
        """The calls that `text` starts with, and where they end. Else it raises ValueError.

        Once it succeeds, more text never changes the outcome.
        """

    @abstractmethod
    def write(self, calls: list[Call]) -> str:
        """As the model would have."""

    @abstractmethod
    def rule(self, lark: Lark, tools: Schemas, parallel: bool) -> str:
        """An expression for one call of any of `tools`, or with `parallel` for one or more."""

    @abstractmethod
    def trigger(self, tools: Schemas) -> str:
        """A regular expression for text after which the model is surely making a call.

        An opener alone is not enough, since an answer may merely mention it.
        """

    @abstractmethod
    def rest(self, lark: Lark, tools: Schemas) -> str:
        """An expression for the rest of the call, in any of the ways that models begin it."""

    def template_id(self, call_id: str) -> str:
        """A call's id as the template wants it."""
        return call_id
