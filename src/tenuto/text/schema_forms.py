"""Finds the schema in the forms in which people have it: wrapped for another API, or misspelt."""

from collections.abc import Mapping
from typing import Any

from tenuto.core.errors import SettingsError
from tenuto.text.schema_parts import ANNOTATIONS, KEYWORDS, Path, Schema, rebuilt

# Where OpenAI's, Anthropic's and MCP's wrappers and tools keep a schema, or another wrapper.
_FORMATS = ("responseformat", "jsonschema", "schema", "format", "text")
_WRAPPED = (*_FORMATS, "function", "parameters", "inputschema")
_BESIDE_WRAPPED = {"type", "format", "additionalProperties", "required"}
_WRAPPER_TYPES = ("json_schema", "function", "json")
_LABELS = {"name", "description", "strict"}  # a wrapper may have these without a schema
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


def _plain(key: str) -> str:
    return key.strip().lower().replace("_", "").replace("-", "")


_SPELLINGS = {_plain(keyword): keyword for keyword in KEYWORDS}


def schema_of_format(format: str | Mapping[str, Any]) -> Schema:
    """Raises if it would leave the answer free although something else was meant."""
    if isinstance(format, str):
        return {"type": "object"}
    schema = _respelt(dict(format))
    kind, content = schema.get("type"), schema.keys() & KEYWORDS - ANNOTATIONS - {"$schema"}
    if content <= _BESIDE_WRAPPED and kind in (None, "object", "json_object", *_WRAPPER_TYPES):
        fields = {_plain(key): value for key, value in schema.items()}
        if inner := [fields[key] for key in _WRAPPED if isinstance(fields.get(key), dict)]:
            return schema_of_format("json" if inner[0].keys() <= _LABELS else inner[0])
        if kind == "json_object":
            return schema_of_format("json")
    strays = [key for key in schema if key not in KEYWORDS and not is_extension(key)]
    strays += [key for key in ("id", "title", "description") if _is_example(schema.get(key, ""))]
    if strays and not content:
        raise SettingsError(
            f"format is not a JSON schema: it has {strays[0]!r:.60}, and no type or properties. "
            'A schema looks like {"type": "object", "properties": {"name": {"type": "string"}}}.'
        )
    return respelt({"type": "object"} | schema if "properties" in schema else schema)


def respelt(schema: Schema) -> Schema:
    """With `minItems` for `MinItems` or `min_items`, and `object` for Gemini's `OBJECT`."""
    copy: Schema = rebuilt(schema, _respelt)
    return copy


def is_extension(key: str) -> bool:
    return key.startswith(("x-", "~"))


def _is_example(value: object) -> bool:
    """Whether an annotation rather looks like a property that was meant, or its type."""
    return not isinstance(value, str) or value in _TYPES


def _respelt(part: Schema, _: Path = ()) -> Schema:
    part = {
        key if (own := _SPELLINGS.get(_plain(key), key)) in part else own: part[key] for key in part
    }
    if isinstance(kind := part.get("type"), list):
        part["type"] = list(map(_type, kind))
    elif kind:
        part["type"] = _type(kind)
    return part


def _type(name: object) -> object:
    return _plain(name) if isinstance(name, str) and _plain(name) in _TYPES else name
