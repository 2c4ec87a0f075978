"""Parses Go's text/template: text, and between {{ and }} pipelines, if, with, range and define."""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

_STRING = r'"(?:[^"\\\n]|\\.)*"|`[^`]*`'
_CHARACTER = r"'(?:[^'\\\n]|\\.)+'"
_ACTION = re.compile(
    rf"\{{\{{(-\s)?(?:/\*.*?\*/|((?:{_STRING}|{_CHARACTER}|[^\"`'])*?))(\s-)?\}}\}}", re.DOTALL
)
_WORD = re.compile(
    rf"\s*({_STRING}|{_CHARACTER}|:=|[=|,(]|\)(?:\.\w+)*|[-+]?\.?\d[\w.]*|\$?[\w.]+|\$)"
)
_CONSTANTS = {"true": True, "false": False, "nil": None}
_SPACE = " \t\r\n"


class GoSyntaxError(Exception):
    pass


@dataclass
class Constant:
    value: Any


@dataclass
class Path:
    """`.A.B`, `$x.A`, `(f x).A`, or with no dot in front, the name of a function."""

    start: "str | Pipeline"
    fields: list[str]


@dataclass
class Pipeline:
    commands: "list[list[Constant | Path]]"
    variables: list[str] = field(default_factory=list)  # that get its value
    declares: bool = False


@dataclass
class Block:
    """`if`, `with`, `range`, `break`, `continue`, or `template` with its `name`."""

    keyword: str
    pipeline: Pipeline | None = None
    body: "list[Node]" = field(default_factory=list)
    otherwise: "list[Node]" = field(default_factory=list)
    name: str = ""


Node: TypeAlias = str | Pipeline | Block


def parse(source: str) -> dict[str, list[Node]]:
    """The templates by name. The main one's is empty."""
    parser = _Parser(source)
    try:
        parser.templates[""], _ = parser.until()
    except (IndexError, ValueError, SyntaxError) as error:
        problem = error if isinstance(error, ValueError) else "an action is incomplete"
        raise GoSyntaxError(f"line {parser.line}: {problem}") from error
    return parser.templates


class _Parser:
    def __init__(self, source: str) -> None:
        self.templates: dict[str, list[Node]] = {}
        self.line = 1
        self._pieces = self._split(source)

    def until(self, *endings: str) -> tuple[list[Node], list[str]]:
        """The nodes before the action that starts with one of `endings`, and its words."""
        nodes: list[Node] = []
        for piece in self._pieces:
            if isinstance(piece, str):
                nodes.append(piece)
            elif piece[0] in endings:
                return nodes, piece
            elif node := self._action(piece):
                nodes.append(node)
        if endings:
            raise ValueError("an {{ end }} is missing")
        return nodes, []

    def _action(self, words: list[str]) -> Node | None:
        match words:
            case ["if" | "with" | "range" as keyword, *rest]:
                block = Block(keyword, _pipeline(rest))
                block.body, (ending, *more) = self.until("else", "end")
                if ending == "else":
                    chained = self._action(more) if more else None
                    block.otherwise = [chained] if chained else self.until("end")[0]
                return block
            case ["break" | "continue" as keyword]:
                return Block(keyword)
            case ["define" | "block" | "template" as keyword, quoted, *rest]:
                name = str(_constant(quoted))
                if keyword != "template":
                    self.templates[name] = self.until("end")[0]
                call = Block("template", _pipeline(rest) if rest else None, name=name)
                return None if keyword == "define" else call
            case ["else" | "end" as keyword, *_]:
                raise ValueError(f"{{{{ {keyword} }}}} belongs to nothing")
        return _pipeline(words)

    def _split(self, source: str) -> Iterator[str | list[str]]:
        """Texts, and the words of each action."""
        at, trims = 0, False
        while (start := source.find("{{", at)) >= 0:
            self.line += source.count("\n", at, start)
            if not (action := _ACTION.match(source, start)):
                raise ValueError("a {{ or a quote is not closed")
            text = source[at:start].lstrip(_SPACE * trims)
            yield text.rstrip(_SPACE) if action[1] else text
            if action[2] is not None:
                if rest := _WORD.sub("", action[2]).strip():
                    raise ValueError(f"{rest[:20]!r} makes no sense here")
                yield _WORD.findall(action[2])
            self.line += action[0].count("\n")
            at, trims = action.end(), bool(action[3])
        yield source[at:].lstrip(_SPACE * trims)


def _pipeline(words: list[str]) -> Pipeline:
    rest = words[::-1]
    pipeline = _take_pipeline(rest)
    if rest:
        raise ValueError("a ) is left over")
    return pipeline


def _take_pipeline(rest: list[str]) -> Pipeline:
    """`rest` has the next word last."""
    pipeline = Pipeline([[]])
    while rest[-2:-1] in ([","], [":="], ["="]) and rest[-1].startswith("$"):
        pipeline.variables.append(rest.pop())
        pipeline.declares = rest.pop() == ":="
    while rest and not rest[-1].startswith(")"):
        if (word := rest.pop()) == "|":
            pipeline.commands.append([])
        elif word == "(":
            inner = _take_pipeline(rest)
            pipeline.commands[-1].append(Path(inner, rest.pop().split(".")[1:]))
        elif word in _CONSTANTS or not re.match(r"[$_a-zA-Z]|\.(?!\d)", word):
            pipeline.commands[-1].append(Constant(_constant(word)))
        else:
            start, *fields = word.split(".")
            pipeline.commands[-1].append(Path(start or ".", [name for name in fields if name]))
    if not all(pipeline.commands):
        raise ValueError("a value is missing")
    return pipeline


def _constant(word: str) -> Any:
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    if word.startswith("`"):
        return word[1:-1].replace("\r", "")
    with warnings.catch_warnings(action="error"):  # as for an unknown escape
        value = ast.literal_eval(word)  # Go's numbers and escapes are Python's too
    return ord(value[:1]) if word.startswith("'") else value
