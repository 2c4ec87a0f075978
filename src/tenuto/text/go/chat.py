"""Gives a Go template a conversation as Ollama does.

A template that reads `.Messages` runs once. An older one has `.System`, `.Prompt` and `.Response`,
and runs once for each turn. In the last, it ends where the response would go.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tenuto.text.go.execution import LAZY_FUNCTIONS, run
from tenuto.text.go.syntax import Block, GoSyntaxError, Node, Path, Pipeline, parse
from tenuto.text.go.values import (
    FUNCTIONS,
    JsonList,
    JsonMap,
    JsonStruct,
    Struct,
    Types,
    typescript,
)

_NEXT_ANSWER = "59260814735926081473"
_RESPONSE = Pipeline([[Path(".", ["Response"])]])


class GoTemplate:
    def __init__(self, source: str) -> None:
        self._templates = parse(source)
        paths = [path for nodes in self._templates.values() for path in _paths(nodes)]
        for name in (path.start for path in paths if isinstance(path.start, str)):
            if name[0] not in "$." and name not in FUNCTIONS and name not in LAZY_FUNCTIONS:
                raise GoSyntaxError(f"there is no function {name:.40}")
        fields = {name for path in paths for name in path.fields}
        self._reads_messages = "Messages" in fields
        self._nodes = self._templates[""] + [_RESPONSE] * fields.isdisjoint(
            ("Messages", "Response")
        )

    def generate(self, variables: Mapping[str, Any]) -> Iterator[str]:
        """`variables` are those that a Jinja template gets."""
        messages = _collated(variables["messages"])
        is_closed = variables.get("add_generation_prompt") and messages[-1]["Role"] == "assistant"
        if is_closed:  # a template leaves a last answer open, so it gets one more to be cut off
            messages.append(_message({"role": "assistant", "content": _NEXT_ANSWER}))
        thinking = {
            "Think": bool(variables.get("enable_thinking")),
            "IsThinkSet": "enable_thinking" in variables,
            "ThinkLevel": variables.get("reasoning_effort", ""),
        }
        for nodes, data in self._runs(messages, variables.get("tools") or ()):
            for text in run(nodes, data | thinking, self._templates):
                yield text.partition(_NEXT_ANSWER)[0]
                if _NEXT_ANSWER in text:
                    return

    def _runs(
        self, messages: list[Struct], tools: Any
    ) -> Iterator[tuple[list[Node], dict[str, Any]]]:
        if self._reads_messages:
            system = "\n\n".join(m["Content"] for m in messages if m["Role"] == "system")
            data = {"System": system, "Messages": messages, "Tools": JsonList(map(_tool, tools))}
            yield self._nodes, data | {"Response": ""}
            return
        order = {"system": "System", "user": "Prompt", "assistant": "Response"}
        turn = dict.fromkeys(order.values(), "")
        for message in messages:
            if name := order.get(message["Role"]):
                if turn["Response"] or (name == "System" and turn["Prompt"]):
                    yield self._nodes, turn
                    turn = dict.fromkeys(turn, "")
                turn[name] = message["Content"]
        yield _through_response(self._nodes)[0], turn


def _paths(nodes: list[Node]) -> Iterator[Path]:
    for node in nodes:
        if isinstance(node, Block):
            yield from _paths([node.pipeline or "", *node.body, *node.otherwise])
        elif isinstance(node, Pipeline):
            for path in (one for command in node.commands for one in command):
                if isinstance(path, Path):
                    yield path
                    yield from _paths([path.start])


def _through_response(nodes: list[Node]) -> tuple[list[Node], bool]:
    """The nodes up to the first that writes the response, and whether any does."""
    for index, node in enumerate(nodes):
        if isinstance(node, Block):
            (body, in_body), (otherwise, in_otherwise) = map(
                _through_response, (node.body, node.otherwise)
            )
            if in_body or in_otherwise:
                return [*nodes[:index], replace(node, body=body, otherwise=otherwise)], True
        elif any("Response" in path.fields for path in _paths([node])):
            return nodes[: index + 1], True
    return nodes, False


def _collated(messages: list[dict[str, Any]]) -> list[Struct]:
    """Neighbours with one role become one message, but for the results of tools."""
    collated: list[Struct] = []
    for message in map(_message, messages):
        if collated and collated[-1]["Role"] == message["Role"] != "tool":
            collated[-1]["Content"] += "\n\n" + message["Content"]
            collated[-1]["ToolCalls"] += message["ToolCalls"]
        else:
            collated.append(message)
    return collated


def _message(message: Mapping[str, Any]) -> Struct:
    calls = [
        Struct(
            ID=call.get("id", ""),
            Function=Struct(
                Index=index,
                Name=call["function"]["name"],
                Arguments=JsonMap(call["function"]["arguments"]),
            ),
        )
        for index, call in enumerate(message.get("tool_calls") or ())
    ]
    return Struct(
        Role=message["role"],
        Content=message["content"],
        Thinking=message.get("thinking", ""),
        Images=[],
        ToolCalls=calls,
        ToolName=message.get("name", "") if message["role"] == "tool" else "",
        ToolCallID=message.get("tool_call_id", ""),
    )


def _tool(tool: Mapping[str, Any]) -> Struct:
    given, schema = tool["function"], tool["function"].get("parameters") or {}
    kept = {"type": schema.get("type", "")} | _present(schema, "$defs", "items", "required")
    kept["properties"] = JsonMap(_properties(schema))
    parameters = Struct(
        kept,
        Type=kept["type"],
        Defs=kept.get("$defs"),
        Items=kept.get("items"),
        Required=kept.get("required", []),
        Properties=kept["properties"],
    )
    fields = {"name": given["name"], "description": given.get("description", "")}
    function = _struct(Struct, fields | {"parameters": parameters})
    return _struct(JsonStruct, {"type": "function", "function": function})


def _struct(kind: type[Struct], fields: dict[str, Any]) -> Struct:
    return kind(fields, **{name.capitalize(): value for name, value in fields.items()})


def _present(schema: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: schema[key] for key in keys if schema.get(key)}


def _properties(schema: Mapping[str, Any]) -> dict[str, Struct]:
    return {name: _property(own) for name, own in (schema.get("properties") or {}).items()}


def _property(given: Any) -> Struct:
    """Ollama shows a model only these keys of a schema."""
    schema = given if isinstance(given, dict) else {}
    kinds = schema.get("type") or []
    known = {
        **schema,
        "anyOf": list(map(_property, schema.get("anyOf") or ())),
        "type": Types([kinds] if isinstance(kinds, str) else kinds),
        "properties": Struct(_properties(schema)),
    }
    shown = _present(known, "anyOf", "type", "items", "description", "enum")
    shown |= {"properties": known["properties"]} if "properties" in schema else {}
    shown |= _present(known, "required")
    own = Struct(
        shown,
        AnyOf=known["anyOf"],
        Type=known["type"],
        Items=schema.get("items"),
        Description=schema.get("description", ""),
        Enum=schema.get("enum", []),
        Properties=_properties(schema),
        Required=schema.get("required", []),
    )
    own["ToTypeScriptType"] = typescript(own)
    return own
