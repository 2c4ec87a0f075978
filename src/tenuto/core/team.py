"""Several models that answer as one. Values are checked once, when these are made."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, NoReturn, TypeAlias, TypeVar

from tenuto.core import checks
from tenuto.core.errors import SettingsError
from tenuto.core.urls import all_public

SETTINGS = ("draft", "cascade", "specialists")  # those that name other models
DRAFT_MODES = ("auto", "ngram", "off")  # any other `draft` names a model
TOPICS = ("math", "code")
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

THRESHOLD = 0.2
PLAUSIBILITY = 0.5

MAX_TIERS = 8
MAX_EXAMPLES = 1000

Reference: TypeAlias = str | os.PathLike[str]
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Step:
    """What a rule is told about the next token."""

    models: tuple[str, ...]  # the team's, smallest first
    text: str  # the answer so far
    position: int  # how many tokens that is
    writer: str | None  # the model that wrote the last of them
    proposal: str  # what the smallest model would write; "" to end the answer
    confidence: float  # the probability that it gives to that


Route: TypeAlias = Callable[[Step], str | int]  # one of `step.models`, or its index


@dataclass(frozen=True)
class Cascade:
    """Smaller models write what they are sure of. `small` is one, or several, smallest first."""

    small: tuple[str, ...]
    threshold: float = THRESHOLD  # the least confidence; 0: the smallest alone, 1: the largest
    plausibility: float = PLAUSIBILITY  # the least share of a larger model's top probability
    route: Route | None = None  # decides in place of those two

    def __post_init__(self) -> None:
        small = tuple(reference("small", item) for item in _listed(self.small))
        if not 0 < len(small) < MAX_TIERS:
            raise checks.invalid("small", self.small, f"1 to {MAX_TIERS - 1} models")
        if not (self.route is None or callable(self.route)):
            raise checks.invalid("route", self.route, "a Python function")
        checks.store(
            self,
            small=small,
            threshold=checks.number("threshold", self.threshold, 0, 1),
            plausibility=checks.number("plausibility", self.plausibility, 0, 1),
        )


@dataclass(frozen=True)
class Specialist:
    """A model for a built-in `topic`, or for whatever resembles `examples`."""

    model: str
    topic: str | None = None
    examples: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        examples = _listed(self.examples)
        checks.store(self, model=reference("A specialist's model", self.model), examples=examples)
        if len(examples) > MAX_EXAMPLES or not all(
            isinstance(text, str) and text.strip() for text in examples
        ):
            raise checks.invalid("examples", self.examples, f"up to {MAX_EXAMPLES} texts")
        if not examples and self.topic not in TOPICS:
            raise SettingsError(
                f"The specialist {self.model:.80} needs a topic ({' or '.join(TOPICS)}), "
                "or examples of its own."
            )
        if not isinstance(self.topic, str | None):
            raise checks.invalid("topic", self.topic, "text")


class Team:
    """For `tenuto.load`. `models` is one, or a cascade, smallest first. The last is the main model.

    `route` is called for each token, and says which of the models writes it.
    """

    def __init__(
        self,
        models: Reference | Iterable[Reference],
        *,
        threshold: float | None = None,
        plausibility: float | None = None,
        route: Route | None = None,
        draft: Reference | None = None,
        specialists: Iterable[Specialist | Mapping[str, Any]] = (),
    ) -> None:
        if not (names := [reference("A team's model", item) for item in _listed(models)]):
            raise SettingsError("A team needs a model. Give one, or several, smallest first.")
        given = {"threshold": threshold, "plausibility": plausibility, "route": route}
        rule: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        if rule and len(names) == 1:
            raise SettingsError(f"{min(rule)} needs two models or more. List them, smallest first.")
        self.model = names.pop()
        self.cascade = Cascade(tuple(names), **rule) if names else None
        self.draft = None if draft is None else reference("draft", draft)
        self.specialists = specialists_of(specialists)

    @property
    def settings(self) -> dict[str, Any]:
        """A team is its main model with these defaults."""
        given = {"draft": self.draft, "cascade": self.cascade, "specialists": self.specialists}
        return {name: value for name, value in given.items() if value}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Team) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"<Team of {self.model!r} with {self.settings}>"


def reference(name: str, value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not (isinstance(text, str) and text.strip()):
        raise checks.invalid(name, value, "a model's name or path")
    return text


def cascade_of(value: object) -> Cascade | None:
    """False turns a team's cascade off."""
    return None if value is None or value is False else _from_mapping(Cascade, "cascade", value)


def specialists_of(value: object) -> tuple[Specialist, ...]:
    return tuple(_from_mapping(Specialist, "A specialist", item) for item in _listed(value))


def as_json(value: Any) -> Any:
    """Settings with their cascade and specialists as plain data. A `route` is left out."""
    if isinstance(value, Cascade | Specialist):
        value = {name: item for name, item in vars(value).items() if item is not None}
        value.pop("route", None)
    if isinstance(value, Mapping):
        return {name: as_json(item) for name, item in value.items()}
    return list(map(as_json, value)) if isinstance(value, tuple | list) else value


def without_credentials(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """`parameters` without the credentials in URLs. A pulled model is found without them."""
    return {
        key: json.loads(all_public(json.dumps(as_json(value)))) if key in SETTINGS else value
        for key, value in parameters.items()
    }


def unsaved(_: object) -> NoReturn:
    """Takes the place of a `route` in a restored generation, since no file can hold a function."""
    raise SettingsError(
        "This generation's team has a route function, which is not saved. "
        "Give the team again: tenuto.restore(path, team)."
    )


def _listed(value: Any) -> tuple[Any, ...]:
    is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return tuple(value) if is_list else (value,)


def _from_mapping(kind: type[_T], name: str, value: object) -> _T:
    if isinstance(value, kind):
        return value
    required, *optional = (field.name for field in fields(kind))  # type: ignore[arg-type]
    if not (isinstance(value, Mapping) and required in value and {*value} <= {required, *optional}):
        others = " and ".join(key for key in optional if key != "route")
        raise checks.invalid(name, value, f"a table with {required}, and at most {others}")
    return kind(**{key: item for key, item in value.items() if item is not None or key == required})
