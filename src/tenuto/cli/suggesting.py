"""Tells somebody who has named no model, or one that does not exist, what to run."""

from tenuto.core.units import format_bytes

_MOST_STORED = 5


def what_to_run() -> str:
    from tenuto.diagnose.suggestions import suggestions
    from tenuto.hosting.performance.this_machine import measured, read_this_machine
    from tenuto.store import Store

    stored = [entry.name for entry in Store().list()]
    names = ", ".join(stored[:_MOST_STORED])
    if len(stored) > _MOST_STORED:
        names += " (`tenuto list` has more)"
    found = suggestions(measured(read_this_machine()))
    width = max(len(one.name) for one in found)
    lines = [
        f"  tenuto run {one.name:<{width}}  {format_bytes(one.size_bytes):>7}"
        f"  {one.tokens_per_second:3.0f} tokens/s  {one.about}"
        for one in found
    ]
    heading = "These suit this machine's processor and memory. Sizes and speeds are estimates."
    return "\n".join([*[f"Already here: {names}"] * bool(stored), heading, *lines])
