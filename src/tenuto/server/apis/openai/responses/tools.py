"""This API's tools as plain functions, which are all that models know, and their calls back."""

from collections.abc import Iterator
from typing import Any

from tenuto.server.replies import Object, present

_FIELDS = {"name": str, "description": str, "parameters": dict, "strict": bool}


class Tools:
    """A namespace is a group of tools. A custom tool takes one text, and no JSON."""

    def __init__(self, given: list[Object]) -> None:
        self._all = list(_flattened(given))

    @property
    def as_functions(self) -> list[Any]:
        """The others stay as they are, for the library to leave out or to refuse."""
        return [_as_function(tool, group) if _is_named(tool) else tool for tool, group in self._all]

    def choice(self, given: str | Object) -> Any:
        match given:
            case {"type": "allowed_tools", "tools": list(listed), **rest}:
                return {**rest, "type": "allowed_tools", "tools": Tools(listed).as_functions}
            case {"name": str(name), "namespace": group}:
                return {"name": full_name(name, group)}
        return given

    def origin(self, called: str) -> tuple[bool, Object]:
        """Whether a call is of a custom tool, and the fields that name that tool."""
        for tool, group in self._all:
            if _is_named(tool) and full_name(tool["name"], group) == called:
                return tool.get("type") == "custom", {
                    "name": tool["name"],
                    **present(namespace=group),
                }
        return False, {"name": called}


def full_name(name: object, namespace: object) -> str:
    return f"{namespace}__{name}" if namespace not in (None, "", "functions") else str(name)


def echoed(tool: Object) -> Object | None:
    """In OpenAI's form, however loosely it was sent. None for one that was left out."""
    match tool:
        case {"type": "custom" | "namespace", "name": str()}:
            return tool
        case {"function": {"name": str()} as function} | ({"name": str()} as function):
            kept = {k: v for k, v in function.items() if isinstance(v, _FIELDS.get(k, ()))}
            return {"type": "function", "parameters": None, "strict": None} | kept
    return None


def _flattened(tools: list[Any]) -> Iterator[tuple[Any, object]]:
    for tool in tools:
        match tool:
            case {"type": "namespace", "name": str(group), "tools": list(members)}:
                yield from ((member, group) for member in members)
            case {"namespace": group}:
                yield tool, group
            case _:
                yield tool, None


def _is_named(tool: object) -> bool:
    return (
        isinstance(tool, dict)
        and tool.get("type") in ("function", "custom", None)
        and isinstance(tool.get("name"), str)
    )


def _as_function(tool: Object, group: object) -> Object:
    function = tool | {"type": "function", "name": full_name(tool["name"], group)}
    if tool.get("type") != "custom":
        return function
    text: Object = {"type": "string"}
    match tool.get("format"):
        case {"syntax": "regex", "definition": str(pattern)}:
            text["pattern"] = f"^(?:{pattern})$"
        case {"definition": str(grammar)}:
            text["description"] = f"It follows this grammar:\n{grammar}"
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return function | {"parameters": schema}
