"""The tools that a request offers. They are checked once, here."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeAlias

from tenuto.core import checks
from tenuto.core.errors import SettingsError, concerning
from tenuto.core.messages import json_value
from tenuto.core.settings import json_schema
from tenuto.text.schema import normalized

MAX_TOOLS = 512

_NAME = re.compile(r'[^\x00-\x1f"\\<>\[\]]{1,128}')  # what every dialect can write as it is
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # OpenAI's, Anthropic's and MCP's
_FORM = '{"type": "function", "function": {"name": ..., "parameters": ...}}'

_Tool: TypeAlias = dict[str, Any]


@dataclass(frozen=True, slots=True)
class ToolOffer:
    """`tools` are shown to the model. It may call those in `schemas`, and must if `required`."""

    tools: tuple[_Tool, ...]
    schemas: Mapping[str, Mapping[str, Any]]
    required: bool
    parallel: bool
    notices: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        """False if all were left out, and only their notices remain."""
        return bool(self.tools)


def parse_offer(tools: object, choice: object = None, parallel: object = None) -> ToolOffer | None:
    """Checks `tools`, `tool_choice` and `parallel_tool_calls`. None if no tool may be called."""
    parallel = parallel is None or checks.flag("parallel_tool_calls", parallel)
    if choice in ("none", {"type": "none"}):
        return None
    by_name, notices = _parse_tools(() if tools is None else tools)
    shown = tuple(by_name.values())
    schemas = {name: tool["function"]["parameters"] for name, tool in by_name.items()}
    match choice:
        case None | "" | "auto" | {"type": "auto"}:
            return ToolOffer(shown, schemas, False, parallel, notices) if shown or notices else None
        case {"type": "allowed_tools"}:
            return _narrowed(ToolOffer(shown, schemas, False, parallel, notices), choice)
        case "required" | "any" if shown:
            return ToolOffer(shown, schemas, True, parallel, notices)
        case {"function": {"name": str(name)}} | {"name": str(name)} if name in schemas:
            return ToolOffer(shown, {name: schemas[name]}, True, False, notices)
        case "required" | "any" | {"function": {"name": str()}} | {"name": str()}:
            raise SettingsError(f"tools lacks what tool_choice asks for: {choice!r:.200}. Add it.")
    wanted = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
    raise checks.invalid("tool_choice", choice, wanted)


def _narrowed(offer: ToolOffer, choice: Any) -> ToolOffer | None:
    """All tools are shown, so that the prompt stays cached, and only those listed may be called."""
    match choice.get("allowed_tools", choice):
        case {"mode": "auto" | "required" as mode, "tools": list(listed)}:
            names = _parse_tools(listed)[0].keys()
            schemas = {name: schema for name, schema in offer.schemas.items() if name in names}
            if len(schemas) == len(names) > 0:
                return replace(offer, schemas=schemas, required=mode == "required")
    raise checks.invalid("tool_choice", choice, "a mode and a list of some of the tools")


@concerning("tools")
def _parse_tools(tools: object) -> tuple[dict[str, _Tool], tuple[str, ...]]:
    """The tools by name, and a notice for each duplicate or hosted tool that is left out."""
    if isinstance(tools, str | bytes | Mapping) or not isinstance(tools, Iterable):
        raise checks.invalid("tools", tools, "a list")
    given = list(islice(tools, MAX_TOOLS + 1))
    if len(given) > MAX_TOOLS:
        raise SettingsError(f"There are more than {MAX_TOOLS} tools. Offer fewer.")
    by_name: dict[str, _Tool] = {}
    notices = []
    for index, tool in enumerate(given):
        if not isinstance(tool, Mapping):
            raise checks.invalid(f"tools[{index}]", tool, _FORM)
        if (kind := tool.get("type") or "function") != "function":
            notices.append(f"tools[{index}] is no function but {kind!r:.40}, and was left out.")
            continue
        parsed = _parse_function(tool.get("function", tool), f"tools[{index}]")
        if by_name.setdefault(name := parsed["function"]["name"], parsed) != parsed:
            notices.append(f"tools[{index}] is a second tool called {name}, and was left out.")
    if not by_name and any("function" in tool for tool in given):  # its type is misspelt
        raise checks.invalid("tools[0]", given[0], _FORM)
    return by_name, tuple(notices)


def _parse_function(function: Any, place: str) -> _Tool:
    """The tool in OpenAI's form, with all the fields that templates expect."""
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise checks.invalid(place, function, _FORM)
    if not _NAME.fullmatch(name := json_value(function["name"], place)):
        wanted = "1 to 128 characters, without quotes, brackets or backslashes"
        raise checks.invalid(f"The name of {place}", name, wanted)
    description = function.get("description") or ""
    if not isinstance(description, str):
        raise checks.invalid(f"The description of {name}", description, "text")
    parameters = _parameters(name, next(filter(None, map(function.get, _SCHEMA_KEYS)), None))
    fields = {"name": name, "description": json_value(description, place), "parameters": parameters}
    return {"type": "function", "function": fields}


def _parameters(name: str, given: object) -> dict[str, Any]:
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            given = json.loads(given)
    schema = normalized(json_schema(f"The schema of {name}", given or {"properties": {}}))
    kind = schema.pop("type", None) or "object"
    if kind in ("string", "number", "integer", "boolean", "array"):  # others, as "dict", mean one
        raise checks.invalid(f"The type of the parameters of {name}", kind, '"object"')
    return {"type": "object"} | {key: value for key, value in schema.items() if value is not None}
