"""Checks of single values. Each returns the value in its usual type, or says what was wanted."""

from numbers import Integral, Real
from typing import Any

from tenuto.core.errors import SettingsError

INT32_MAX = 2**31 - 1


def store(frozen: object, **values: object) -> None:
    """Sets fields of a frozen dataclass, from its `__post_init__`."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)


def invalid(name: str, value: object, wanted: str) -> SettingsError:
    return SettingsError(f"{name} must be {wanted}, not {value!r:.80}.")


def number(name: str, value: Any, low: float, high: float) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):
        raise invalid(name, value, f"a number from {low:g} to {high:g}")
    return float(value)


def integer(name: str, value: Any, low: int, high: int = INT32_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise invalid(name, value, f"a whole number from {low} to {high}")
    return int(value)


def unless_unset(name: str, value: Any, high: int) -> int | None:
    return None if value is None or value == -1 else integer(name, value, 0, high)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise invalid(name, value, "true or false")
    return value


def choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise invalid(name, value, f"one of {', '.join(choices)}")
