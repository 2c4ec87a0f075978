"""Divides a schema into what a grammar can enforce, and the rest, which the user is told of.

llguidance refuses a whole schema for one keyword that it cannot follow. What has an equivalent is
rewritten, and what it never follows is left out. Whether it follows a pattern, a bound or a `oneOf`
depends on the value, so those are found by trying.
"""

import json
import math
import re
from collections.abc import Collection
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

from tenuto.core.errors import SettingsError
from tenuto.core.matcher import problem_with
from tenuto.text.lark import Lark
from tenuto.text.schema import ANNOTATIONS, LIMITS, SHAPES, Path, Schema, is_extension, rebuilt

_DOUBTFUL = LIMITS | {"oneOf", "patternProperties", "propertyNames"}
_OFTEN_INVALID = {"type", "required", "enum", "$ref"}  # in tools that are written by hand
_COMBINING = {"anyOf", "oneOf", "$ref"}
_OPENING = {"additionalProperties", "patternProperties", "minProperties"}
_BOUNDS = {"minimum": math.inf, "exclusiveMinimum": math.inf}  # and the way inwards
_BOUNDS |= {"maximum": -math.inf, "exclusiveMaximum": -math.inf}
_EXACT_INTEGERS = 2**53  # llguidance reads a bound as a float
_LARGEST_BOUND = 2**63  # and would take any beyond this for this
_MAX_LISTED_CHARS = 20_000  # that writing out one object's names may add
_MAX_TRIES = 128  # for one schema; what is still in doubt after them is left out


def enforce_format(schema: Schema) -> tuple[Schema, list[str]]:
    """The schema that can be enforced, and a notice of the rest. Raises if it is invalid."""
    schema, left_out = _enforce(schema, _DOUBTFUL)
    return schema, _notices("The answer's schema", left_out)


def enforce_parameters(schema: Schema, tool: str) -> tuple[Schema, list[str]]:
    """For a tool's schema. An invalid one allows any object, so that other tools still work."""
    try:
        schema, left_out = _enforce(schema, _DOUBTFUL | _OFTEN_INVALID)
    except SettingsError:
        schema, left_out = {"type": "object"}, [()]
    return schema, _notices(f"The schema of {tool}", left_out)


def _notices(name: str, left_out: list[Path]) -> list[str]:
    """Names each path as JSON Pointer writes it."""
    steps = ([step.replace("~", "~0").replace("/", "~1") for step in path] for path in left_out)
    listed = ", ".join("/".join(["", *path]) or "all of it" for path in steps)
    listed = "".join(filter(str.isprintable, listed))
    return [f"{name} cannot be enforced in full, so check these: {listed}"] if listed else []


def _enforce(original: Schema, doubtful: Collection[str]) -> tuple[Schema, list[Path]]:
    """With the keywords that were left out. Raises if leaving some out does not help."""
    left_out: list[Path] = []
    schema = _closed(rebuilt(original, partial(_rewritten, left_out)))
    if not _problem(schema, ()):
        return _without(schema, ()), left_out
    candidates = [
        (*path, key)
        for path, part in _parts(schema).items()
        for key in part
        if key in doubtful or (key == "additionalProperties" and path[-2:-1] == ("allOf",))
    ]
    candidates.sort(key=lambda path: path[-1] == "format")  # a pattern beside one is more exact
    if problem := _problem(schema, candidates):
        raise SettingsError(f"format cannot be used: {problem}. Correct the schema.")
    refused = _refused(schema, candidates)
    return _without(schema, refused), left_out + refused


def _refused(schema: Schema, candidates: list[Path]) -> list[Path]:
    """Finds by bisection which of the `candidates` llguidance refuses."""
    absent, groups = set(candidates), [candidates]
    for _ in range(_MAX_TRIES):
        if not groups:
            break
        group = groups.pop()
        if not _problem(schema, absent.difference(group)):
            absent.difference_update(group)
        elif half := len(group) // 2:
            groups += [group[half:], group[:half]]
    return [path for path in candidates if path in absent]


def _problem(schema: Schema, absent: Collection[Path]) -> str | None:
    lark = Lark({})
    return problem_with(lark.source(lark.json(_without(schema, absent))))


def _without(schema: Schema, absent: Collection[Path]) -> Schema:
    """A copy without the keywords at the `absent` paths. A `oneOf` becomes an `anyOf`."""
    copy = rebuilt(schema, lambda part, _: part)
    for *steps, key in sorted(absent, key=len, reverse=True):  # inner ones while their paths hold
        part: Any = copy
        for step in steps:
            part = part[int(step) if isinstance(part, list) else step]
        value = part.pop(key)
        if key == "oneOf":
            part.setdefault("anyOf", value)
    listed = rebuilt(copy, lambda part, _: _with_names_listed(part, copy))
    return rebuilt(listed, lambda part, _: _with_valid_ref(part, copy))


def _rewritten(left_out: list[Path], part: Schema, path: Path) -> Schema | bool:
    if part.get("not") in ({}, True) and path:
        return False
    if part.pop("nullable", False) is True and isinstance(part.get("type"), str):
        part["type"] = [part["type"], "null"]
    if not part.get("uniqueItems"):
        part.pop("uniqueItems", None)
    if "discriminator" in part and "oneOf" in part:  # its choices cannot overlap
        part.setdefault("anyOf", part.pop("oneOf"))
    if version := re.fullmatch("uuid([1-8])", str(part.get("format"))):
        part = {"pattern": f"^.{{14}}{version[1]}.{{4}}[89ab].{{16}}$"} | part | {"format": "uuid"}
    known = {key: value for key, value in part.items() if key in SHAPES or key in _DOUBTFUL}
    for key, inwards in _BOUNDS.items():
        if isinstance(bound := known.get(key), int | float) and abs(bound) > _EXACT_INTEGERS:
            del known[key]
            if abs(bound) <= _LARGEST_BOUND:
                known[key] = int(math.nextafter(bound, inwards))
    for key in ("const", "enum"):
        if _has_large_integer(known.get(key)):
            del known[key]
    ignored = (key for key in part if key not in known and key not in ANNOTATIONS)
    left_out += [(*path, key) for key in ignored if not is_extension(key)]
    if isinstance(least := part.get("minProperties"), int) and least > 1:
        left_out.append((*path, "minProperties"))  # a key that comes twice counts twice
    return known


def _with_names_listed(part: Schema, root: Schema) -> Schema:
    """`propertyNames` as `properties` or `patternProperties`, where that says the same."""
    names, rest = part.get("propertyNames"), {k: v for k, v in part.items() if k != "propertyNames"}
    match names:
        case {"$ref": str(target)} if isinstance(root.get("$defs"), dict):
            names = root["$defs"].get(target.removeprefix("#/$defs/"))
    if not isinstance(names, dict):
        return part
    rules = {
        k: v for k, v in names.items() if k not in ANNOTATIONS and (k, v) != ("type", "string")
    }
    if not rules:
        return rest
    if len(rules) > 1 or part.get("properties") or "patternProperties" in part:
        return part
    values, closed = part.get("additionalProperties", True), rest | {"additionalProperties": False}
    match rules:
        case {"enum": list(choices)}:
            text = json.dumps(values)
            if len(choices) * len(text) <= _MAX_LISTED_CHARS and "propertyNames" not in text:
                return closed | {"properties": dict.fromkeys(map(str, choices), values)}
        case {"const": str(name)}:
            return closed | {"properties": {name: values}}
        case {"pattern": str(pattern)}:
            return closed | {"patternProperties": {pattern: values}}
    return part


def _with_valid_ref(part: Schema, root: Schema) -> Schema:
    """Its `$ref` as a URI, which zod does not escape, and through a `oneOf` that was renamed."""
    if not (isinstance(target := part.get("$ref"), str) and target.startswith("#/")):
        return part
    steps, place = unquote(target).split("/"), root
    for index, step in enumerate(steps[1:], 1):
        if step == "oneOf" and step not in place:
            step = steps[index] = "anyOf"
        inner = place.get(step)
        inner = {str(n): item for n, item in enumerate(inner)} if isinstance(inner, list) else inner
        place = inner if isinstance(inner, dict) else {}
    return part | {"$ref": quote("/".join(steps), safe="#/$")}


def _has_large_integer(value: object) -> bool:
    """llguidance would write it with other last digits."""
    if isinstance(value, list | dict):
        return any(map(_has_large_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _EXACT_INTEGERS


def _closed(schema: Schema) -> Schema:
    """A copy in which an object that lists its properties has no others, unless it says so.

    JSON Schema allows others by default, and a small model then invents them without end.
    """

    def close(part: Schema, _: Path) -> Schema:
        listed, required = part.get("properties"), part.get("required", [])
        if isinstance(listed, dict) and isinstance(required, list) and not part.keys() & _OPENING:
            part["additionalProperties"] = any(str(name) not in listed for name in required)
        return part

    is_spread = any(  # an object's properties, over several parts
        "allOf" in part or ("properties" in part and part.keys() & _COMBINING)
        for part in _parts(schema).values()
    )
    return schema if is_spread else rebuilt(schema, close)


def _parts(schema: Schema) -> dict[Path, Schema]:
    found: dict[Path, Schema] = {}
    rebuilt(schema, lambda part, path: found.setdefault(path, part))
    return found
