"""The tools that a request offers. They are checked once, here."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from tenuto import checks
from tenuto.errors import SettingsError
from tenuto.messages import json_value
from tenuto.settings import json_schema

MAX_TOOLS = 512

_NAME = re.compile(r'[^\x00-\x1f"\\<>\[\]]{1,128}')  # what every dialect can write as it is


@dataclass(frozen=True, slots=True)
class Offer:
    """`tools` are shown to the model. It may call those in `schemas`, and must if `required`."""

    tools: tuple[dict[str, Any], ...]
    schemas: Mapping[str, Mapping[str, Any]]
    required: bool
    parallel: bool


def parse_offer(tools: object, choice: object = None, parallel: object = None) -> Offer | None:
    """None, if no tool may be called."""
    parallel = parallel is None or checks.flag("parallel_tool_calls", parallel)
    parsed = _parse_tools(() if tools is None else tools)
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in parsed}
    if len(schemas) < len(parsed):
        raise SettingsError("Two tools have the same name. Give each its own.")
    match choice:
        case "none":
            return None
        case None | "auto":
            return Offer(parsed, schemas, False, parallel) if parsed else None
        case "required" if parsed:
            return Offer(parsed, schemas, True, parallel)
        case {"function": {"name": str(name)}} if name in schemas:
            return Offer(parsed, {name: schemas[name]}, True, False)
        case "required" | {"function": {"name": str()}}:
            raise SettingsError(f"tools lacks what tool_choice asks for: {choice!r:.200}. Add it.")
    wanted = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
    raise checks.invalid("tool_choice", choice, wanted)


def _parse_tools(tools: object) -> tuple[dict[str, Any], ...]:
    if isinstance(tools, str | bytes | Mapping) or not isinstance(tools, Iterable):
        raise checks.invalid("tools", tools, "a list")
    given = list(islice(tools, MAX_TOOLS + 1))
    if len(given) > MAX_TOOLS:
        raise SettingsError(f"There are more than {MAX_TOOLS} tools. Offer fewer.")
    return tuple(map(_parse_tool, given))


def _parse_tool(tool: Any) -> dict[str, Any]:
    """With all the fields that templates count on."""
    match tool:
        case {"function": {"name": str(name)} as function} if tool.get("type") in (
            None,
            "function",
        ):
            name = json_value(name, "A tool")
        case _:
            wanted = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
            raise checks.invalid("A tool", tool, wanted)
    if not _NAME.fullmatch(name):
        wanted = "1 to 128 characters, without quotes, brackets or backslashes"
        raise checks.invalid("A tool's name", name, wanted)
    description = function.get("description") or ""
    if not isinstance(description, str):
        raise checks.invalid(f"The description of {name}", description, "text")
    schema = json_schema(f"The schema of {name}", function.get("parameters") or {"properties": {}})
    if schema.get("type") not in (None, "object"):
        raise checks.invalid(f"The type of the parameters of {name}", schema["type"], '"object"')
    parameters = {"type": "object"} | {k: v for k, v in schema.items() if v is not None}
    fields = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": json_value(fields, "A tool")}
