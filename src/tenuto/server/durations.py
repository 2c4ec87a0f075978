"""`keep_alive`, in all the ways that people spell it."""

import math
import re

from tenuto.core.errors import SettingsError

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_PART = re.compile(rf"({_NUMBER})({'|'.join(_UNITS)})")
_DURATION = re.compile(rf"([-+]?)(?:({_NUMBER})|(?:{_PART.pattern}){{1,8}})")
_CENTURY_SECONDS = 3.2e9


def parse_duration(value: object, name: str = "keep_alive") -> float:
    """Seconds, from a number or a duration as Go writes it. Infinity if it is negative."""
    seconds: float = math.nan
    if isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, str) and (match := _DURATION.fullmatch(value.strip())):
        parts = [float(number) * _UNITS[unit] for number, unit in _PART.findall(value)]
        seconds = float(match[2] or sum(parts)) * (-1 if match[1] == "-" else 1)
    if seconds < 0 or seconds > _CENTURY_SECONDS:
        return math.inf
    if math.isnan(seconds):
        raise SettingsError(
            f'{name} must be seconds or a duration such as "10m", or -1 for ever, '
            f"not {value!r:.80}."
        )
    return float(seconds)
