"""Fixed text with holes in it, such as `<function=NAME>`. It can be read, written and enforced."""

import re
from collections.abc import Iterable, Mapping

from tenuto.text.lark import Lark

NAME, KEY, ID, NUMBER, TYPE = "\0\1\2\3\4"  # a tool's, an argument's, a call's two, a value's
HOLE = re.compile("([\0-\4])")
# What looks like a marker: <|end|>, </think>, [TOOL_CALLS]. A vocabulary may have it as one token.
TAG = r"<[^<>\s\0-\4]+>|\[/?[A-Z][A-Z_ ]+\]"

_ATOM = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
_FREE = {
    KEY: r'([^\n<>"{}()]{1,128}?)',
    ID: r"[A-Za-z0-9_.:-]{1,64}",
    NUMBER: "[0-9]{1,4}",
    TYPE: "[a-z]{4,7}",
}


def regex(pattern: str, names: Iterable[str] = ()) -> str:
    """Its white space may differ. Its groups are the names and keys in it."""
    holes = _FREE | {NAME: f"({'|'.join(map(re.escape, sorted(names, key=len)[::-1]))})"}
    parts = HOLE.split(pattern)
    return "".join(holes.get(p) or r"\s*".join(map(re.escape, re.split(r"\s+", p))) for p in parts)


def filled(pattern: str, values: Mapping[str, str]) -> str:
    return HOLE.sub(lambda hole: values.get(hole[0], hole[0]), pattern)


def expression(lark: Lark, pattern: str, name: str = "", key: str = "") -> str:
    """For a grammar."""
    given = {NAME: name, KEY: key}
    parts = (
        lark.text(given[part])
        if part in given
        else f"/{_FREE[part]}/"
        if part in _FREE
        else lark.marker(part)
        for part in HOLE.split(pattern)
        if part
    )
    return " ".join(parts)


def atoms(text: str) -> list[str]:
    """Tags, words and single characters: the places between them are those where text is cut."""
    return _ATOM.findall(text)


def shared_start(a: str, b: str) -> str:
    return "".join(_shared(atoms(a), atoms(b)))


def shared_end(a: str, b: str) -> str:
    return "".join(_shared(atoms(a)[::-1], atoms(b)[::-1])[::-1])


def _shared(a: list[str], b: list[str]) -> list[str]:
    pairs = enumerate(zip(a, b, strict=False))
    return a[: next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))]
