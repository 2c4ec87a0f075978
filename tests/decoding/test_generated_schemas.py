"""Every schema that pydantic writes is taken, and any answer that its grammar allows is valid."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from support.scripted import ByteVocabulary
from tenuto.core.sequence import Sequence
from tenuto.core.settings import Settings
from tenuto.decoding.grammar import Grammars
from tenuto.text.prompt import Prompt
from tenuto.text.shape import shape_of

generated = SimpleNamespace(
    **runpy.run_path(Path(__file__).parents[2] / "benchmarks/generated_schemas.py")
)
INT = {"type": "integer"}


def closed(**properties):
    listed = {"properties": properties, "required": list(properties)}
    return {"type": "object", **listed, "additionalProperties": False}


def record(names):
    return closed(value={"type": "object", "propertyNames": names, "additionalProperties": INT})


SCHEMAS = (
    generated.from_pydantic()
    | {  # and in the manner of zod, which benchmarks/schemas.py runs
        "record": record({"type": "string"}),
        "record of enum": record({"type": "string", "enum": ["a", "b"]}),
        "record of look-ahead": record({"type": "string", "pattern": "^(?!a)"}),
        "starts with": closed(value={"type": "string", "format": "starts_with", "pattern": "^a.*"}),
        "local time": closed(value={"type": "string", "format": "time", "pattern": r"^\d\d:\d\d$"}),
        "never": closed(value={"type": "array", "items": {"not": {}}}),
        "xor": closed(value={"oneOf": [{"type": "number"}, INT]}),
        "intersection": {"allOf": [closed(a=INT), closed(b=INT)]},
        "large enum": closed(value={"type": "integer", "enum": [1234567890123456789]}),
        "odd name": closed(value={"$ref": "#/$defs/a~1b c"}) | {"$defs": {"a/b c": INT}},
        "into oneOf": closed(
            a={"oneOf": [INT, {"type": "null"}], "discriminator": {}},
            value={"$ref": "#/properties/a/oneOf/0"},
        ),
        "misspelt": closed(value={"type": "array", "minItem": 2}),
    }
)
GRAMMARS = Grammars(ByteVocabulary())


def prepared(name):
    settings = Settings(format=SCHEMAS[name])
    shape, notices = shape_of(Prompt((1,), ()), {}, settings.format)
    return GRAMMARS.mask(Sequence((1,), settings, 0, 1, shape=shape)), generated.named_in(notices)


def random_answer(mask, seed):
    rng, answer = np.random.default_rng(seed), []
    while not mask.is_complete(answer):
        weights = mask.allowed(answer) * 1.0
        weights[list(b'"}]')] *= rng.choice([1, 30])
        weights[128:] /= 50
        answer.append(int(rng.choice(len(weights), p=weights / weights.sum())))
    return bytes(answer).decode()


@pytest.mark.parametrize("name", SCHEMAS)
def test_answers_are_valid_but_for_what_a_notice_names(name):
    mask, unenforced = prepared(name)
    for seed in range(3):
        assert generated.faults(random_answer(mask, seed), SCHEMAS[name], unenforced) == []


@pytest.mark.parametrize(
    ("name", "keyword"),
    [
        ("set[int]", "uniqueItems"),
        ("Path", "format"),
        ("look-ahead", "pattern"),
        ("word boundary", "pattern"),
        ("uint64", "exclusiveMaximum"),
        ("starts with", "format"),
        ("local time", "format"),
        ("record of look-ahead", "propertyNames"),
        ("xor", "oneOf"),
        ("large enum", "enum"),
        ("misspelt", "minItem"),
        *((name, None) for name in ("int64", "dict[Literal, int]", "dict[Colour, Cat]", "UUID4")),
        *((name, None) for name in ("990 optional", "record", "record of enum", "never")),
    ],
)
def test_only_what_cannot_be_enforced_is_left_out(name, keyword):
    assert prepared(name)[1] == ([f"/properties/value/{keyword}"] if keyword else [])


@pytest.mark.parametrize("name", ["int64", "uint64"])
def test_a_large_bound_leaves_large_numbers_possible(name):
    number = 2**63 - 2000 if name == "int64" else 2**64 - 1
    assert prepared(name)[0].is_complete(list(b'{"value": %d}' % number))
