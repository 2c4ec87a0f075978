"""The ways in which a pair can answer. Each is a team, so what was measured is what is written."""

from dataclasses import dataclass
from enum import StrEnum, auto

from tenuto.core.team import PLAUSIBILITY, Team

_PLAUSIBILITIES = (min(round(5 * PLAUSIBILITY, 4), 1), PLAUSIBILITY, round(PLAUSIBILITY / 5, 4))


class Kind(StrEnum):
    LARGE = auto()
    LOOKUP = auto()
    DRAFT = auto()
    CASCADE = auto()
    SMALL = auto()


@dataclass(frozen=True, slots=True)
class Condition:
    name: str
    kind: Kind
    team: Team


def conditions(large: str, small: str, *, foreign: bool, unchecked: bool) -> list[Condition]:
    """The baseline is the first, and the small model alone the last. `foreign`: their tokenizers
    differ, so that neither can check the other's tokens."""
    found = [
        Condition("large alone", Kind.LARGE, Team(large, draft="off")),
        Condition("lookup", Kind.LOOKUP, Team(large, draft="ngram")),
    ]
    if not foreign:
        found.append(Condition("draft", Kind.DRAFT, Team(large, draft=small)))
        for value in _PLAUSIBILITIES:
            team = Team([small, large], plausibility=value)
            found.append(Condition(f"cascade, plausibility {value:g}", Kind.CASCADE, team))
    for value in (0.8, 0.5) if foreign else (0.8,) if unchecked else ():
        team = Team([small, large], threshold=value, plausibility=0)
        found.append(Condition(f"unchecked, threshold {value:g}", Kind.CASCADE, team))
    alone = Team([small, large], threshold=0, draft="off")
    return [*found, Condition("small alone", Kind.SMALL, alone)]
