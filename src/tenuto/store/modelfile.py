"""Ollama's Modelfile: what its instructions mean, and how a model is written as one."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tenuto.core.errors import SettingsError
from tenuto.core.events import Report, ignore
from tenuto.core.team import DRAFT_MODES
from tenuto.store import teams
from tenuto.store.builds import projectors
from tenuto.store.definition import Definition
from tenuto.store.entry import ModelEntry
from tenuto.store.modelfile_syntax import Instruction, instructions, invalid, notice
from tenuto.store.ollama import SETTING_NAMES

_KNOWN = "FROM, SYSTEM, PARAMETER, TEMPLATE, ADAPTER, MESSAGE or LICENSE"
_ROLES = ("system", "user", "assistant", "tool")
_WORDS = {"draft": DRAFT_MODES, "format": ("json",)}
_OPTION_NAMES = {setting: option for option, setting in SETTING_NAMES.items()}


@dataclass(frozen=True)
class Modelfile:
    base: str  # what follows FROM
    definition: Definition


def parse_modelfile(text: str, report: Report = ignore) -> Modelfile:
    """`report` is told of each line that has no effect, or that may be meant another way."""
    collected = _Collector(report)
    for instruction in instructions(text, report):
        collected.add(instruction)
    if not collected.texts.get("FROM"):
        raise SettingsError("A Modelfile needs exactly one FROM, as in: FROM smollm2:360m")
    definition = Definition(
        system=collected.texts.get("SYSTEM"),
        template=collected.texts.get("TEMPLATE"),
        renderer=collected.texts.get("RENDERER"),
        parameters=collected.parameters,
        messages=collected.messages or None,
        license="\n".join(collected.licenses) or None,
        adapter=collected.texts.get("ADAPTER"),
        projector=collected.texts.get("projector"),
    )
    return Modelfile(collected.texts["FROM"], definition)


class _Collector:
    def __init__(self, report: Report) -> None:
        self.texts: dict[str, str] = {}
        self.parameters: dict[str, Any] = {}
        self.messages: list[dict[str, str]] = []
        self.licenses: list[str] = []
        self._report = report
        self._lines: dict[str, int] = {}  # of what can be set only once

    def add(self, one: Instruction) -> None:
        match one.name:
            case "PARAMETER" | "MESSAGE" if not (one.key and (one.value or one.quoted)):
                raise invalid(one.line, f"{one.name} takes a name and a value. Give both.")
            case "PARAMETER" if one.key == "stop":
                self.parameters.setdefault("stop", []).extend(self._stops(one))
            case "PARAMETER":
                self._set_once(SETTING_NAMES.get(one.key, one.key), one.line)
                self.parameters[one.key] = self._checked(one, _typed(one.key, one.value))
            case "MESSAGE":
                if one.key not in _ROLES:
                    self._notify(one, f"{one.key!r:.40} is taken as the role. Did you mean user?")
                self.messages.append({"role": one.key, "content": one.value})
            case "FROM" if self._is_projector(one.value):
                self.texts["projector"] = one.value
            case "FROM" | "ADAPTER" if one.name in self.texts:
                raise invalid(one.line, f"there can be only one {one.name}. Remove the others.")
            case "FROM" | "ADAPTER" | "SYSTEM" | "TEMPLATE" | "RENDERER":
                self._set_once(one.name, one.line)
                self.texts[one.name] = one.value
            case "LICENSE":
                self.licenses.append(one.value)
            case "PARSER" | "REQUIRES":
                self._notify(one, f"{one.name} concerns Ollama's own code, and is left out.")
            case _:
                word = one.name.partition("://")[0]  # a URL may hold a password
                raise invalid(one.line, f"there is no instruction {word!r:.40}. Use {_KNOWN}.")

    def _is_projector(self, reference: str) -> bool:
        """A second FROM may name one. `ollama show --modelfile` gives it as a blob's path."""
        is_second_blob = "FROM" in self.texts and "sha256-" in reference
        return "projector" not in self.texts and (bool(projectors([reference])) or is_second_blob)

    def _stops(self, one: Instruction) -> list[str]:
        listed = None if one.quoted else _typed("stop", one.value)
        if listed and isinstance(listed, list) and all(isinstance(text, str) for text in listed):
            return list(self._checked(one, listed))
        if "\\" in one.value:
            self._notify(one, 'a \\ is a plain character here. For escapes, write JSON: ["\\n"].')
        return list(self._checked(one, [one.value]))

    def _checked(self, one: Instruction, value: Any) -> Any:
        if value is None:
            self._notify(one, f"null leaves {one.key} as it is in the model of FROM.")
        try:
            Definition(parameters={one.key: value}).checked(ignore)
        except SettingsError as error:
            raise invalid(one.line, error) from None
        return value

    def _set_once(self, subject: str, line: int) -> None:
        if earlier := self._lines.get(subject):
            self._report(notice(earlier, f"this has no effect: line {line} sets {subject} again."))
        self._lines[subject] = line

    def _notify(self, one: Instruction, text: str) -> None:
        self._report(notice(one.line, text))


def write_modelfile(entry: ModelEntry, base: str) -> str:
    """The model as a Modelfile. A text that cannot be quoted is inherited from `base`."""
    groups = {
        "TEMPLATE": [_written("TEMPLATE", entry.template)] if entry.template else [],
        "SYSTEM": [_written("SYSTEM", entry.system)] if entry.system else [],
        "PARAMETER": [_written(f"PARAMETER {name}", value) for name, value in _options(entry)],
        "MESSAGE": list(map(_written_message, entry.messages)),
        "LICENSE": [_written("LICENSE", entry.license)] if entry.license else [],
    }
    lines = [_written("FROM", base) or f"FROM {base}"]
    for name, group in groups.items():
        inherited = f"# {name} cannot be written here, and comes from the model above."
        lines += filter(None, group) if all(group) else [inherited]
    return "\n".join(lines) + "\n"


def write_parameters(entry: ModelEntry) -> str:
    """As `ollama show --parameters` prints them."""
    return "\n".join(
        f"{name:<30} {json.dumps(value, ensure_ascii=False) if name == 'stop' else value}"
        for name, value in _options(entry)
    )


def _written(head: str, value: str) -> str | None:
    """The plainest line that reads back as `value`, if any does."""
    if "\r" in value or "\0" in value:  # reading the file would change or refuse it
        return None
    listlike = head == "PARAMETER stop" and value.startswith('["')
    if value and not listlike and _reads_as(line := f"{head} {value}", value, without_notices=True):
        return line
    return line if _reads_as(line := f'{head} """{value}"""', value) else None


def _reads_as(line: str, value: str, *, without_notices: bool = False) -> bool:
    notices: list[object] = []
    with suppress(SettingsError):
        values = [one.value for one in instructions(line, notices.append)]
        return values == [value] and not (without_notices and notices)
    return False


def _written_message(message: Mapping[str, Any]) -> str | None:
    """MESSAGE has no place for a tool call, and reads its role as one word in small letters."""
    is_plain = len(message) == 2 and re.fullmatch(r"[a-z_]+", message["role"])
    return _written(f"MESSAGE {message['role']}", message["content"]) if is_plain else None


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
