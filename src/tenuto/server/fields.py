"""Finds which field of a request an error is about, so that it is called what the client called it.

An error names a setting as the library does, such as `max_tokens`. A client may have sent that as
`options.num_predict`, or as `max_output_tokens`.
"""

from collections.abc import Iterable

from tenuto.core.errors import ContextOverflowError, TenutoError
from tenuto.text.template import RefusalError

# The fields that can give a setting, in Ollama's API and in OpenAI's. Of two, the first counts.
# Every other setting is a field of its own name.
_OLLAMA = {"max_tokens": ("num_predict",), "messages": ("messages", "prompt")}
_OPENAI = {
    "max_tokens": ("max_completion_tokens", "max_output_tokens", "max_tokens"),
    "messages": ("messages", "input", "prompt"),
    "format": ("response_format", "text.format"),
    "think": ("reasoning_effort", "reasoning.effort"),
    "repeat_penalty": ("repetition_penalty", "repeat_penalty"),
    "top_logprobs": ("top_logprobs", "logprobs"),
}
_COMMON = {
    "context": ("num_ctx",),
    **{name: (f"cascade.{name}",) for name in ("small", "threshold", "plausibility")},
}


def field_at_fault(error: TenutoError, body: object, *, openai: bool) -> str | None:
    """Its path in `body`, with dots. None if the error is about nothing that was sent."""
    about_prompt = isinstance(error, ContextOverflowError | RefusalError)
    if not (setting := "messages" if about_prompt else error.setting):
        return None
    names = (_COMMON | (_OPENAI if openai else _OLLAMA)).get(setting, (setting,))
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
