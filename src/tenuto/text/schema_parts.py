"""The keywords of JSON Schema, and a walk over a schema's parts."""

from collections.abc import Callable
from typing import Any, TypeAlias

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


def rebuilt(schema: Any, change: Callable[[Schema, Path], Any], path: Path = ()) -> Any:
    """A copy in which `change` has replaced each part, the outer ones first."""
    if not isinstance(schema, dict) or not isinstance(schema := change(dict(schema), path), dict):
        return schema

    def inner(key: str, value: Any) -> Any:
        if key in _NAMED_PARTS and isinstance(value, dict):
            return {name: rebuilt(part, change, (*path, key, name)) for name, part in value.items()}
        if key in _PARTS and isinstance(value, list):
            return [rebuilt(part, change, (*path, key, str(n))) for n, part in enumerate(value)]
        return rebuilt(value, change, (*path, key)) if key in _PARTS else value

    return {key: inner(key, value) for key, value in schema.items()}


def parts(schema: Schema) -> dict[Path, Schema]:
    found: dict[Path, Schema] = {}
    rebuilt(schema, lambda part, path: found.setdefault(path, part))
    return found


def pointer(path: Path) -> str:
    """As JSON Pointer writes it."""
    text = "".join("/" + step.replace("~", "~0").replace("/", "~1") for step in path)
    return "".join(filter(str.isprintable, text))
