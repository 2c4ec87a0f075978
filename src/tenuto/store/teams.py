"""A team is its main model's entry, with parameters that name the other models."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tenuto.core.errors import SettingsError
from tenuto.core.events import Notice, Report
from tenuto.core.settings import Settings
from tenuto.core.team import DRAFT_MODES, EMBEDDER, as_json
from tenuto.core.team import SETTINGS as SETTINGS
from tenuto.core.team import without_credentials as without_credentials
from tenuto.store.entry import ModelEntry
from tenuto.store.references import name_from_file


def team_entry(main: ModelEntry, settings: Mapping[str, Any], name: str) -> ModelEntry:
    parameters = {**main.parameters, **settings}
    return replace(
        main, name=name, parent=main.name, parameters=parameters, created=True, team_file=None
    )


def from_file(main: ModelEntry, settings: Mapping[str, Any], path: Path) -> ModelEntry:
    entry = team_entry(main, as_json(settings), name_from_file(path.name))
    return replace(entry, team_file=location(path))


def location(path: Path) -> str:
    """A team file's absolute path, which is the same from any working folder."""
    return str(path.parent.resolve() / path.name)


def by_name(parameters: Mapping[str, Any], name_of: Callable[[str], str]) -> dict[str, Any]:
    """`parameters` with a stored name for each model. `name_of` stores one and gives its name."""
    given = settings_of(parameters)
    if given.cascade and given.cascade.route:
        raise SettingsError("A route is code, and cannot be stored. Give it to `tenuto.load`.")
    names = {model: name_of(model) for model in needs(parameters)}
    named = {
        "draft": given.draft if given.draft in DRAFT_MODES else names[given.draft],
        "cascade": replace(given.cascade, small=tuple(map(names.__getitem__, given.cascade.small)))
        if given.cascade
        else False,
        "specialists": [replace(one, model=names[one.model]) for one in given.specialists],
    }
    return {key: as_json(named.get(key, value)) for key, value in parameters.items()}


def settings_of(parameters: Mapping[str, Any]) -> Settings:
    return Settings().updated({key: parameters.get(key) for key in SETTINGS})


def needs(parameters: Mapping[str, Any]) -> tuple[str, ...]:
    """The models that a team loads beside its main one."""
    settings = settings_of(parameters)
    return (*settings.partners, *([EMBEDDER] if settings.specialists else []))


def without_team(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in parameters.items() if name not in SETTINGS}


def is_team(entry: ModelEntry) -> bool:
    return bool(entry.team_file or needs(entry.parameters))


def as_data(entry: ModelEntry) -> dict[str, Any] | None:
    """The team's settings and partners as JSON data, or None if `entry` is no team."""
    shown = without_credentials(entry.parameters)
    settings = {key: value for key in SETTINGS if (value := shown.get(key))}
    return {"partners": list(needs(settings)), **settings} if is_team(entry) else None


def check_name(name: str, members: Iterable[str]) -> None:
    if name.lower() in map(str.lower, members):
        raise SettingsError(
            f"{name} is one of this team's models, and would be lost. Give the team another name."
        )


def main_alone(entry: ModelEntry, report: Report) -> ModelEntry:
    """Returns `entry`, with a notice if it is a team. For commands that look at one model."""
    if is_team(entry):
        report(Notice(f"{entry.name} is a team. This is about its main model alone."))
    return entry
