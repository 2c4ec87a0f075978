"""Runs a parsed Go template."""

from collections import ChainMap
from collections.abc import Generator, Iterable
from typing import Any, TypeAlias

from tenuto.text.go.syntax import Block, Constant, Node, Path, Pipeline
from tenuto.text.go.values import FUNCTIONS, Struct, to_text

Scope: TypeAlias = ChainMap[str, Any]  # the variables, and "." too
Run: TypeAlias = Generator[str, None, str]  # texts, and then "break", "continue" or ""

LAZY_FUNCTIONS = {"and": False, "or": True}  # each stops at the first value of this truth


def run(nodes: list[Node], data: Any, templates: dict[str, list[Node]]) -> Run:
    return _nodes(nodes, ChainMap({"$": data, ".": data}), templates)


def _nodes(nodes: list[Node], scope: Scope, templates: dict[str, list[Node]]) -> Run:
    for node in nodes:
        if isinstance(node, str):
            yield node
        elif isinstance(node, Pipeline):
            value = _assigned(node, scope)
            if not node.variables:
                yield "<no value>" if value is None else to_text(value)
        elif jump := (yield from _block(node, scope.new_child(), templates)):
            return jump
    return ""


def _block(block: Block, scope: Scope, templates: dict[str, list[Node]]) -> Run:
    if block.keyword == "template":
        data = block.pipeline and _value(block.pipeline, scope)
        return (yield from run(templates[block.name], data, templates))
    if not block.pipeline:
        return block.keyword
    value = _assigned(block.pipeline, scope)
    if not value:
        return (yield from _nodes(block.otherwise, scope, templates))
    if block.keyword != "range":
        scope["."] = value if block.keyword == "with" else scope["."]
        return (yield from _nodes(block.body, scope, templates))
    for key, item in _items(value):
        names = dict(zip(block.pipeline.variables[::-1], (item, key), strict=False))
        inner = scope.new_child({".": item, **names})
        if (yield from _nodes(block.body, inner, templates)) == "break":
            break
    return ""


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, str | Struct):
        raise TypeError("range needs a list or a map")
    if isinstance(value, dict):
        return sorted(value.items())
    return enumerate(range(value) if isinstance(value, int) else value)


def _assigned(pipeline: Pipeline, scope: Scope) -> Any:
    value = _value(pipeline, scope)
    for name in pipeline.variables:
        holders = (level for level in scope.maps if pipeline.declares or name in level)
        if (holder := next(holders, None)) is None:
            raise NameError(f"{name} is not declared")
        holder[name] = value
    return value


def _value(pipeline: Pipeline, scope: Scope) -> Any:
    piped: list[Constant] = []
    for first, *arguments in pipeline.commands:
        piped = [Constant(_operand(first, scope, [*arguments, *piped]))]
    return piped[0].value


def _operand(operand: Constant | Path, scope: Scope, arguments: list[Constant | Path]) -> Any:
    if isinstance(operand, Constant):
        return operand.value
    start, values = operand.start, (_operand(one, scope, []) for one in arguments)
    if isinstance(start, Pipeline):
        value = _assigned(start, scope)
    elif start[0] in "$.":
        value = scope[start]
    elif start in LAZY_FUNCTIONS:
        value = None
        for value in values:
            if bool(value) == LAZY_FUNCTIONS[start]:
                break
    else:
        value = FUNCTIONS[start](*values)
    for name in operand.fields:
        value = _field(value, name)
    return value


def _field(value: Any, name: str) -> Any:
    if name == "String" and value is not None:
        return to_text(value)
    if isinstance(value, Struct) and name in value:
        return value[name]
    if value is None or (isinstance(value, dict) and not isinstance(value, Struct)):
        return (value or {}).get(name)
    raise AttributeError(f"there is no field {name}")
