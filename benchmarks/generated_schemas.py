"""Schemas as pydantic and zod write them, and the check of an answer against one."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import re
import subprocess
import uuid
from copy import deepcopy
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pydantic
from pydantic import BaseModel, Field, create_model


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: set[str] = set()


class Tree(BaseModel):
    value: int
    children: list["Tree"] = []


class Open(BaseModel, extra="allow"):
    name: str


class Point(NamedTuple):
    x: float
    y: float


@dataclasses.dataclass
class Span:
    start: datetime.date
    days: int = 1


def _having(kind: Any, **constraints: Any) -> Any:
    return Annotated[kind, Field(**constraints)]


_PYDANTIC = {
    **{kind.__name__: kind for kind in (str, int, float, bool, bytes, complex, list, dict, set)},
    **{kind.__name__: kind for kind in (Colour, Cat, Tree, Open, Point, Span, pathlib.Path)},
    **{kind.__name__: kind for kind in (uuid.UUID, decimal.Decimal, fractions.Fraction)},
    **{name: getattr(datetime, name) for name in ("datetime", "date", "time", "timedelta")},
    **{name: getattr(ipaddress, name) for name in ("IPv4Address", "IPv6Address", "IPv4Network")},
    **{
        name: getattr(pydantic, name)
        for name in """AnyUrl HttpUrl PostgresDsn UUID4 SecretStr FilePath DirectoryPath Base64Str
        IPvAnyAddress PositiveInt NegativeFloat FiniteFloat ByteSize PastDate AwareDatetime Json
        JsonValue StrictBool ImportString PaymentCardNumber""".split()  # noqa: SIM905
    },
    "Any": Any,
    "None": None,
    "Pattern": re.Pattern,
    "optional": str | None,
    "union": int | str | list[float],
    "union of models": Cat | Dog,
    "discriminated": _having(Cat | Dog, discriminator="kind"),
    "list of unions": list[_having(Cat | Dog, discriminator="kind")],
    "literals": Literal["a", 1, True, None],
    "set[int]": set[int],
    "frozenset[Colour]": frozenset[Colour],
    "deque": collections.deque[int],
    "Counter": collections.Counter[str],
    "tuple": tuple[int, str],
    "empty tuple": tuple[()],
    "long tuple": tuple[int, ...],
    "dict[Literal, int]": dict[Literal["a"], int],
    "dict[Literals, set]": dict[Literal["a", "b"], set[int]],
    "dict[Colour, Cat]": dict[Colour, Cat],
    "dict[int, str]": dict[int, str],
    "dict[UUID, int]": dict[uuid.UUID, int],
    "dict[pattern, int]": dict[_having(str, pattern="^x_"), int],
    "dict[short, int]": dict[_having(str, max_length=3), int],
    "sized dict": _having(dict[str, int], min_length=2, max_length=3),
    "sized list": _having(list[int], min_length=2, max_length=4),
    "large list": _having(list[bool], max_length=10**6),
    "sized string": _having(str, min_length=2, max_length=5),
    "large string": _having(str, max_length=2**31 - 1),
    "int64": _having(int, ge=-(2**63), le=2**63 - 1),
    "uint64": _having(int, ge=0, lt=2**64),
    "int128": _having(int, gt=-(2**127), lt=2**127),
    "range": _having(float, gt=0, lt=1),
    "tiny range": _having(float, ge=1e-12, le=1e-9),
    "huge range": _having(float, ge=-1e308, le=1e308),
    "multiple": _having(int, multiple_of=5),
    "cents": _having(float, multiple_of=0.25, ge=0),
    "money": _having(decimal.Decimal, max_digits=6, decimal_places=2),
    "pattern": _having(str, pattern=r"^[A-Z]{2}-\d{3}$"),
    "loose pattern": _having(str, pattern=r"\d"),
    "word boundary": _having(str, pattern=r"\bcat\b"),
    "look-ahead": _having(str, pattern=re.compile(r"^(?=.*\d).{4,8}$")),
    "back-reference": _having(str, pattern=re.compile(r"^(a|b)\1$")),
    "date limit": _having(datetime.date, gt=datetime.date(2020, 1, 1)),
    "described": _having(int, title="Age", description="In years", examples=[3], deprecated=True),
    "990 optional": create_model("Wide", **{f"field{n}": (int, 0) for n in range(990)}),
}

_ZOD = r"""
z.string() | z.number() | z.boolean() | z.null() | z.any() | z.unknown() | z.int() | z.int32()
z.uint32() | z.float32() | z.float64() | z.email() | z.url() | z.httpUrl() | z.uuid() | z.uuidv4()
z.guid() | z.emoji() | z.base64() | z.base64url() | z.nanoid() | z.cuid() | z.cuid2() | z.ulid()
z.ipv4() | z.ipv6() | z.cidrv4() | z.cidrv6() | z.e164() | z.jwt() | z.hostname() | z.hex()
z.hash("md5") | z.iso.date() | z.iso.time() | z.iso.datetime() | z.iso.duration() | z.file()
z.iso.datetime({local: true}) | z.iso.datetime({offset: true}) | z.iso.time().optional()
z.string().startsWith("a") | z.string().endsWith(".txt") | z.string().includes("cat")
z.string().startsWith("a").endsWith("z") | z.string().lowercase() | z.string().uppercase()
z.string().min(2).max(5) | z.string().length(3) | z.string().regex(/\bcat\b/)
z.string().regex(/^(?!no)\w+$/) | z.string().regex(/^\/[^/]+\/\w$/) | z.string().regex(/^[^]$/)
z.number().positive() | z.number().min(0).max(1) | z.number().multipleOf(0.5)
z.number().int().nonnegative() | z.number().int().multipleOf(3) | z.number().gt(1e-7).lt(1e21)
z.enum(["a", "b"]) | z.literal(3) | z.literal(["a", 1]) | z.string().nullable()
z.string().nullish() | z.string().default("a") | z.string().readonly().describe("A name")
z.never().optional() | z.array(z.never()) | z.array(z.int()).min(1).max(3) | z.tuple([])
z.tuple([z.string(), z.int()]) | z.tuple([z.string()], z.int()) | z.json()
z.record(z.string(), z.int()) | z.record(z.enum(["a", "b"]), z.int())
z.partialRecord(z.enum(["a", "b"]), z.int()) | z.record(z.string().regex(/^x/), z.int())
z.record(z.uuid(), z.int()) | z.record(z.string().min(2), z.int()) | z.record(z.number(), z.int())
z.union([z.string(), z.int()]) | z.xor([z.string(), z.email()]) | z.xor([z.number(), z.int()])
z.union([z.object({a: z.int()}), z.object({a: z.int(), b: z.int()})])
z.discriminatedUnion("k", [z.object({k: z.literal(1)}), z.object({k: z.literal(2), a: z.int()})])
z.intersection(z.object({a: z.int()}), z.object({b: z.int()})) | z.int().and(z.number().min(3))
z.strictObject({a: z.int()}) | z.looseObject({a: z.int()}) | z.object({}).catchall(z.int())
z.object({a: z.int(), b: z.string()}).partial() | z.templateLiteral(["id-", z.int()]) | tree
z.object({a: z.string().meta({id: "Name", examples: ["x"], unit: "kg"})})
"""

_ZOD_SCRIPT = """
const {z} = require("zod"), schemas = {};
const tree = z.object({value: z.int(), get children() { return z.array(tree) }});
for (const source of JSON.parse(process.argv[1]))
  for (const target of ["draft-2020-12", "draft-7"])
    schemas[`${source}, ${target}`] = z.toJSONSchema(z.object({value: eval(source)}), {target});
console.log(JSON.stringify(schemas));
"""


def from_pydantic() -> dict[str, Any]:
    return {
        name: create_model("Answer", value=(kind, ...)).model_json_schema()
        for name, kind in _PYDANTIC.items()
    }


def from_zod(folder: pathlib.Path) -> dict[str, Any]:
    """`folder` is one in which `npm install zod` was run."""
    sources = json.dumps(re.split(r" \| |\n", _ZOD.strip()))
    command = ["node", "--eval", _ZOD_SCRIPT, sources]
    return json.loads(subprocess.check_output(command, cwd=folder))


def named_in(notices: list[str]) -> list[str]:
    return [
        path for notice in notices for path in notice.partition("these: ")[2].split(", ") if path
    ]


def faults(text: str, schema: dict[str, Any], unenforced: list[str]) -> list[str]:
    """What is wrong with an answer, apart from the constraints at the paths `unenforced`."""
    schema = deepcopy(schema)
    for path in sorted(unenforced, key=len, reverse=True):
        *steps, keyword = (step.replace("~1", "/") for step in path.split("/")[1:])
        part = schema
        for step in steps:
            part = part[int(step) if isinstance(part, list) else step]
        value = part.pop(keyword)
        if keyword == "oneOf":
            part["anyOf"] = value
    validator = jsonschema.validators.validator_for(schema)(schema)
    return [error.message for error in validator.iter_errors(json.loads(text))]
