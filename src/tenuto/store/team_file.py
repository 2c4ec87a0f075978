"""A team as a TOML file. docs/teams.md lists the keys."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tenuto.core import toml
from tenuto.core.errors import ModelNotFoundError, SettingsError, TenutoError
from tenuto.core.files import StrPath, atomic_write, check_replaceable, expand
from tenuto.core.team import DRAFT_MODES, Specialist, Team, reference
from tenuto.store.references import is_team_file, parse_reference

VERSION = 1

_KEYS = ("version", "model", "draft", "cascade", "specialist")
_CASCADE_KEYS = ("small", "threshold", "plausibility")
_SPECIALIST_KEYS = ("model", "topic", "examples")
_TOPIC_SYNONYMS = {"maths": "math", "mathematics": "math", "coding": "code", "programming": "code"}
_ADVICE = "Put texts in straight quotes, and a path with backslashes in 'single' ones."


def read_team(path: StrPath) -> Team:
    """Its models are names, URLs or absolute paths."""
    folder = expand(path).parent
    with toml.reading(path, VERSION, _ADVICE) as values:
        table = toml.Table("a team", _regrouped(values), _KEYS, specialists="specialist")
        table.require(model="smollm2:1.7b")
        small, rule = _cascade(table.values.get("cascade"), folder)
        return Team(
            [*small, _member("model", table.values["model"], folder)],
            **rule,
            draft=_draft(table.values.get("draft"), folder),
            specialists=[_specialist(item, folder) for item in table.listed("specialist")],
        )


def write_team(path: StrPath, team: Team, comment: str = "") -> None:
    """A model in the file's folder is written relative to it, so that the two can move together."""
    folder = expand(path).parent
    lines = [f"# {_printable(line)}".rstrip() for line in comment.splitlines()]
    lines += toml.assign(
        version=VERSION,
        model=_written(team.model, folder),
        draft=team.draft if team.draft in (None, *DRAFT_MODES) else _written(team.draft, folder),
    )
    if cascade := team.cascade:
        if cascade.route:
            raise SettingsError("A team file cannot hold a route, which is code. Leave it out.")
        small = [_written(model, folder) for model in cascade.small]
        lines += ["", "[cascade]", *toml.assign(small=small if small[1:] else small[0])]
        lines += toml.assign(threshold=cascade.threshold, plausibility=cascade.plausibility)
    for one in team.specialists:
        lines += ["", "[[specialist]]", *toml.assign(model=_written(one.model, folder))]
        lines += toml.assign(topic=one.topic, examples=one.examples or None)
    try:
        data = "\n".join([*lines, ""]).encode()
    except UnicodeEncodeError as error:
        line = error.object[: error.end].rpartition("\n")[2]
        raise SettingsError(f"{line[-80:]!r} is not valid Unicode. Change it.") from None
    check_replaceable(path, "a team file", lambda _: _is_team_file(path))
    with atomic_write(path) as file:
        file.write(data)


def _is_team_file(path: StrPath) -> bool:
    try:
        read_team(path)
    except TenutoError:
        return False
    return True


def _regrouped(values: dict[str, Any]) -> dict[str, Any]:
    """TOML gives a key to the last heading above it, which is easy to overlook."""
    top = {key.lower() for key in values}
    if stray := next((key for key in _CASCADE_KEYS if key in top), None):
        raise SettingsError(f"{stray} belongs to a cascade. Put it below a line [cascade].")
    for heading, value in list(values.items()):
        for table in value if isinstance(value, list) else [value]:
            for key in list(table) if isinstance(table, dict) else ():
                if key.lower() == "draft" and heading.lower() != "draft":
                    if "draft" in map(str.lower, values):
                        raise SettingsError("draft is given twice. Remove one.")
                    values["draft"] = table.pop(key)
                elif (heading.lower(), key.lower()) == ("cascade", "model"):
                    raise SettingsError(
                        "[cascade] has no key 'model'. Put the main model above that line, and "
                        'the small one below it, as small = "smollm2:135m".'
                    )
    return values


def _cascade(values: object, folder: Path) -> tuple[list[str], dict[str, Any]]:
    if isinstance(values, list) and len(values) == 1:  # [[cascade]]
        values = values[0]
    if values is None or values == {}:
        return [], {}
    if not isinstance(values, Mapping):
        raise SettingsError(
            'A team has one [cascade], and below it small = "smollm2:135m", or a list of models.'
        )
    table = toml.Table("[cascade]", values, _CASCADE_KEYS)
    table.require(small="smollm2:135m")
    small = [_member("small", item, folder) for item in table.listed("small") or [[]]]
    return small, {key: _share(table, key) for key in ("threshold", "plausibility")}


def _share(table: toml.Table, key: str) -> float | None:
    value = table.values.get(key)
    if isinstance(value, str) and re.fullmatch(r"0?\.\d+|[01]|1\.0+", value, re.ASCII):
        return float(value)
    if isinstance(value, int | float) and 1 < value <= 100:
        raise SettingsError(f"{key} runs from 0 to 1. For {value:g}%, write {value / 100:g}.")
    return table.number(key, 0, 1)


def _draft(value: object, folder: Path) -> str | None:
    if isinstance(value, bool):
        return "auto" if value else "off"
    if isinstance(value, str) and (mode := value.strip().lower()) in DRAFT_MODES:
        return mode
    return None if value is None else _member("draft", value, folder)


def _specialist(values: object, folder: Path) -> Specialist:
    table = toml.Table("[[specialist]]", values, _SPECIALIST_KEYS, example="examples")
    table.require(model="my-maths-model")
    topic, examples = table.values.get("topic"), table.listed("examples")
    if isinstance(topic, str):
        built_in = _TOPIC_SYNONYMS.get(word := topic.strip().lower(), word)
        topic = topic if examples else built_in
    return Specialist(_member("model", table.values["model"], folder), topic, tuple(examples))


def _member(key: str, value: object, folder: Path) -> str:
    text = reference(key, value).strip()
    try:
        found = parse_reference(text, folder)
    except ModelNotFoundError as error:
        raise SettingsError(str(error)) from None
    if is_team_file(found):
        raise SettingsError(
            f"{text:.80} is a team file, and one cannot name another. Store it with "
            "`tenuto pull`, and give its name."
        )
    return str(found) if isinstance(found, Path) else text


def _written(model: Any, folder: Path) -> str:
    found = Path(member := _member("model", model, Path.cwd()))
    if found.is_relative_to(folder):
        return f"{os.curdir}/{found.relative_to(folder).as_posix()}"
    return member


def _printable(line: str) -> str:
    return "".join(char if char.isprintable() else " " for char in line)
