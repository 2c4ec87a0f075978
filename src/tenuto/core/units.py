"""Sizes as people write and read them."""

import re

_PREFIXES = "KMGT"
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) *(?:([KMGT])(I?))?B?", re.IGNORECASE)


def format_bytes(size_bytes: float) -> str:
    """`1.7 GB`, in powers of 1,000."""
    unit = "B"
    for prefix in _PREFIXES:
        if size_bytes < 999.5:
            break
        size_bytes, unit = size_bytes / 1000, f"{prefix}B"
    return f"{size_bytes:.{1 if unit != 'B' and size_bytes < 9.95 else 0}f} {unit}"


def parse_bytes(text: str) -> int | None:
    """The bytes in `4GB`, `1.5 GiB`, `512m` or `1000`; None for anything else."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        return None
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix.upper()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)
