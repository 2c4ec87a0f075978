"""Ollama's Modelfile: an instruction on each line, whose value may be quoted over several."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tenuto.errors import SettingsError, UnsupportedModelError
from tenuto.store import teams
from tenuto.store.definition import Definition
from tenuto.store.entry import ModelEntry
from tenuto.store.ollama import SETTING_NAMES
from tenuto.team import DRAFT_MODES

NO_ADAPTERS = "Tenuto cannot apply a LoRA adapter. Merge it into the weights, and use those."

_HEAD = re.compile(r"(?:(PARAMETER|MESSAGE)[^\S\n]+(\S+)|(\S+))[^\S\n]*", re.IGNORECASE)
_BLANKS_AND_COMMENTS = re.compile(r"(?:\s|#.*)*+")
_VALUE = re.compile(
    r'"""(.*?)"""[ \t]*$|"(?!"")(.*?)"[ \t]*$|(?!")([^\n]*)', re.DOTALL | re.MULTILINE
)
_ENDS_A_VALUE = re.compile(r'"""[ \t]*\r?\n|\r')
_FOR_OLLAMA_ALONE = ("PARSER", "RENDERER", "REQUIRES")  # they name parts of its own code
_WORDS = {"draft": DRAFT_MODES, "format": ("json",)}
_OPTION_NAMES = {setting: option for option, setting in SETTING_NAMES.items()}


@dataclass(frozen=True)
class Modelfile:
    base: str  # what follows FROM
    definition: Definition


@dataclass
class _Found:
    values: dict[str, list[str]] = field(default_factory=dict)
    parameters: dict[str, Any] = field(default_factory=dict)
    messages: list[dict[str, str]] = field(default_factory=list)


def parse_modelfile(text: str) -> Modelfile:
    found = _Found()
    for line, instruction, key, value in _instructions(text):
        match instruction:
            case "PARAMETER" if key == "stop":
                found.parameters.setdefault(key, []).append(value)
            case "PARAMETER" if key and value:
                found.parameters[key] = _typed(key, value)
            case "MESSAGE" if key:
                found.messages.append({"role": key, "content": value})
            case "PARAMETER" | "MESSAGE":
                raise _invalid(line, f"{instruction} takes a name and a value. Give both.")
            case "FROM" | "SYSTEM" | "TEMPLATE" | "LICENSE":
                found.values.setdefault(instruction, []).append(value)
            case "ADAPTER":
                raise UnsupportedModelError(f"Line {line} of the Modelfile: {NO_ADAPTERS}")
            case _ if instruction not in _FOR_OLLAMA_ALONE:
                known = "FROM, SYSTEM, PARAMETER, TEMPLATE, MESSAGE or LICENSE"
                raise _invalid(line, f"there is no instruction {instruction!r:.40}. Use {known}.")
    bases = found.values.get("FROM", [])
    if len(bases) != 1 or not bases[0]:
        raise SettingsError("A Modelfile needs exactly one FROM, as in: FROM smollm2:360m")
    last = {instruction: values[-1] for instruction, values in found.values.items()}
    definition = Definition(
        system=last.get("SYSTEM"),
        template=last.get("TEMPLATE"),
        parameters=found.parameters,
        messages=found.messages or None,
        license="\n".join(found.values.get("LICENSE", ())) or None,
    )
    return Modelfile(bases[0], definition)


def write_modelfile(entry: ModelEntry, base: str) -> str:
    """`base` leads to `entry`, so a text that the format cannot quote is still inherited."""
    groups = [
        [("TEMPLATE", entry.template)] if entry.template else [],
        [("SYSTEM", entry.system)] if entry.system else [],
        [(f"PARAMETER {name}", value) for name, value in _options(entry)],
        [(f"MESSAGE {message['role']}", message["content"]) for message in entry.messages],
        [("LICENSE", entry.license)] if entry.license else [],
    ]
    lines = [f"FROM {_quoted(base)}"]
    for group in groups:
        if any(_ENDS_A_VALUE.search(value) for _, value in group):
            lines.append(f"# {group[0][0]} cannot be quoted here, and comes from the model above.")
        else:
            lines += [f"{head} {_quoted(value)}" for head, value in group]
    return "\n".join(lines) + "\n"


def write_parameters(entry: ModelEntry) -> str:
    """As `ollama show --parameters` prints them."""
    return "\n".join(
        f"{name:<30} {json.dumps(value, ensure_ascii=False) if name == 'stop' else value}"
        for name, value in _options(entry)
    )


def _instructions(text: str) -> Iterator[tuple[int, str, str, str]]:
    """Each with its line's number, and the name that PARAMETER and MESSAGE take first."""
    position, line = 0, 1
    while (blanks := _BLANKS_AND_COMMENTS.match(text, position)) and (
        head := _HEAD.match(text, blanks.end())
    ):
        line += blanks[0].count("\n")
        value = _VALUE.match(text, head.end())
        if not value or not value.lastindex:
            raise _invalid(line, "a quote is never closed. Close it at the end of a line.")
        content = value[3].strip() if value[3] else value[value.lastindex]
        yield line, (head[1] or head[3]).upper(), (head[2] or "").lower(), content
        position, line = value.end(), line + value[0].count("\n")


def _typed(key: str, value: str) -> Any:
    if value.lower() in _WORDS.get(key, ()):
        return value.lower()
    if key in ("draft", "cache_salt"):  # text, even if it looks like a number
        return value
    for kind in (int, float):
        with suppress(ValueError):
            return kind(value)
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    return value


def _options(entry: ModelEntry) -> Iterator[tuple[str, str]]:
    if entry.context:
        yield "num_ctx", str(entry.context)
    for name, value in teams.without_credentials(entry.parameters).items():
        if value is None:  # as a manifest may have it: the default
            continue
        if name == "stop":
            yield from (("stop", text) for text in ([value] if isinstance(value, str) else value))
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield _OPTION_NAMES.get(name, name), text


def _quoted(value: str) -> str:
    bare = value and value == value.strip() and "\n" not in value and value[0] != '"'
    return value if bare else f'"""{value}"""'


def _invalid(line: int, problem: str) -> SettingsError:
    return SettingsError(f"Line {line} of the Modelfile: {problem}")
