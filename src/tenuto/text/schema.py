"""JSON Schema: its keywords, a walk over a schema's parts, and the forms in which people have one.

A schema may come wrapped for another API, or misspelt.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from tenuto.core.errors import SettingsError

Schema: TypeAlias = dict[str, Any]
Path: TypeAlias = tuple[str, ...]


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NAMED_PARTS = _words("properties patternProperties $defs definitions")
_PARTS = _words("items prefixItems additionalItems additionalProperties anyOf oneOf allOf")

# llguidance reads these, although it cannot follow every value of each.
SHAPES = _NAMED_PARTS | _PARTS | _words("type enum const required $ref $id $anchor $schema")
LIMITS = _words(
    """pattern format minLength maxLength minItems maxItems minProperties maxProperties
    minimum maximum exclusiveMinimum exclusiveMaximum multipleOf"""
)
# These say nothing of which values are valid.
ANNOTATIONS = _words(
    """title description default examples example deprecated readOnly writeOnly $comment id
    discriminator propertyOrdering contentMediaType contentEncoding contentSchema strict"""
)
_OTHERS = _words(
    """uniqueItems propertyNames nullable not if then else contains minContains maxContains
    dependentRequired dependentSchemas dependencies unevaluatedItems unevaluatedProperties"""
)
KEYWORDS = SHAPES | LIMITS | ANNOTATIONS | _OTHERS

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
    """The schema in `format`, unwrapped. Raises for a mapping that is evidently no schema."""
    if isinstance(format, str):
        return {"type": "object"}
    schema = _normalized_part(dict(format))
    kind, content = schema.get("type"), schema.keys() & KEYWORDS - ANNOTATIONS - {"$schema"}
    if content <= _BESIDE_WRAPPED and kind in (None, "object", "json_object", *_WRAPPER_TYPES):
        fields = {_plain(key): value for key, value in schema.items()}
        if inner := [fields[key] for key in _WRAPPED if isinstance(fields.get(key), dict)]:
            return schema_of_format("json" if inner[0].keys() <= _LABELS else inner[0])
        if kind == "json_object":
            return schema_of_format("json")
    unknown = [key for key in schema if key not in KEYWORDS and not is_extension(key)]
    unknown += [key for key in ("id", "title", "description") if _is_example(schema.get(key, ""))]
    if unknown and not content:
        raise SettingsError(
            f"format is not a JSON schema: it has {unknown[0]!r:.60}, and no type or properties. "
            'A schema looks like {"type": "object", "properties": {"name": {"type": "string"}}}.'
        )
    return normalized({"type": "object"} | schema if "properties" in schema else schema)


def normalized(schema: Schema) -> Schema:
    """With `minItems` for `MinItems` or `min_items`, and `object` for Gemini's `OBJECT`."""
    return rebuilt(schema, _normalized_part)


def is_extension(key: str) -> bool:
    return key.startswith(("x-", "~"))


def _is_example(value: object) -> bool:
    """Whether an annotation rather looks like a property that was meant, or its type."""
    return not isinstance(value, str) or value in _TYPES


def _normalized_part(part: Schema, _: Path = ()) -> Schema:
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


def rebuilt(schema: Schema, change: Callable[[Schema, Path], Any]) -> Schema:
    """A copy in which `change` has replaced each part, the outer ones first."""

    def part(value: Any, path: Path) -> Any:
        if not isinstance(value, dict) or not isinstance(value := change(dict(value), path), dict):
            return value
        return {key: keyword(key, item, (*path, key)) for key, item in value.items()}

    def keyword(key: str, value: Any, path: Path) -> Any:
        if key in _NAMED_PARTS and isinstance(value, dict):
            return {name: part(item, (*path, name)) for name, item in value.items()}
        if key in _PARTS and isinstance(value, list):
            return [part(item, (*path, str(n))) for n, item in enumerate(value)]
        return part(value, path) if key in _PARTS else value

    return dict(part(schema, ()))
