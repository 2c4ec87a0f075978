"""The options that name other models to work with the main one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tenuto.core import checks, team
from tenuto.core.errors import SettingsError
from tenuto.core.settings import Settings
from tenuto.core.team import Cascade

CASCADE_FIELDS = ("small", "threshold", "plausibility")


@dataclass(frozen=True)
class Partners:
    draft: str | None = None
    small: tuple[str, ...] = ()
    threshold: float | None = None
    plausibility: float | None = None
    preview: str | None = None

    def __post_init__(self) -> None:
        """A mistake should not wait for a download."""
        Settings().updated(self.settings(Cascade(("any",))))
        if self.preview is not None and self.preview.strip() in ("", *team.DRAFT_MODES):
            raise checks.invalid("--preview", self.preview, "a small model, such as smollm2:135m")

    @property
    def to_load(self) -> dict[str, Any]:
        """The settings that are known before the main model is."""
        return self.settings(None) if self.small else Partners(self.draft).settings(None)

    def settings(self, own: Cascade | None) -> dict[str, Any]:
        """As JSON, for a model that has `own` as its cascade."""
        given = {name: getattr(self, name) for name in CASCADE_FIELDS}
        given = {name: value for name, value in given.items() if value not in (None, ())}
        cascade = adjusted(own, given, way_out="--small MODEL") if given else None
        settings = {"draft": self.draft, "cascade": cascade}
        return {name: value for name, value in settings.items() if value is not None}


def adjusted(cascade: Cascade | None, changes: Mapping[str, Any], way_out: str) -> dict[str, Any]:
    """The cascade with `changes`, as JSON."""
    if not (cascade or "small" in changes):
        raise SettingsError(f"A {max(changes)} needs a small model. Name one with {way_out}.")
    return dict(team.as_json(team.cascade_of({**team.as_json(cascade or {}), **changes})))
