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

    def template_id(self, call_id: str) -> str:
        """A call's id as the template wants it."""
        return call_id
