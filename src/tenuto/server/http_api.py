"""What the server must know of an API: its routes, its reply formats and how it words errors."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from fastapi import APIRouter

from tenuto.core.errors import ContextOverflowError, TenutoError
from tenuto.server.replies import Object, ReplyFormat
from tenuto.text.template import RefusalError

_COMMON_FIELDS = {
    "context": ("num_ctx",),
    **{name: (f"cascade.{name}",) for name in ("small", "threshold", "plausibility")},
}


@dataclass(frozen=True)
class HttpApi:
    prefixes: tuple[str, ...]  # of the paths whose errors it words; the longest match wins
    routers: tuple[APIRouter, ...]
    reply_formats: tuple[type[ReplyFormat], ...]
    error_body: Callable[[TenutoError, str | None], Object]  # given the field at fault, if any
    error_schema: tuple[str, Object]  # that body's name and schema in /openapi.json
    # The request fields that can give a setting, where they are not named as the setting is.
    # If a client sends two of them, the first counts.
    fields: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def field_at_fault(self, error: TenutoError, body: object) -> str | None:
        """The dotted path in `body` of what an error is about, or None if that was not sent.

        An error names a setting as the library does, such as `max_tokens`. A client may have sent
        that as `options.num_predict`, or as `max_output_tokens`.
        """
        about_prompt = isinstance(error, ContextOverflowError | RefusalError)
        if not (setting := "messages" if about_prompt else error.setting):
            return None
        names = {**_COMMON_FIELDS, **self.fields}.get(setting, (setting,))
        paths = (f"{place}{name}" for name in names for place in ("", "options."))
        return next((path for path in paths if sent_part(path.split("."), body) == path), None)


def sent_part(steps: Iterable[str | int], body: object) -> str:
    """As much of a path as leads to a value in `body`. The case of a name does not matter."""
    found = []
    for step in map(str, steps):
        if isinstance(body, dict):
            body = next((value for name, value in body.items() if name.lower() == step), None)
        elif isinstance(body, list) and step.isdecimal() and int(step) < len(body):
            body = body[int(step)]
        else:
            break
        if body is None:
            break
        found.append(step)
    return ".".join(found)
