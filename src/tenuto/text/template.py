"""A chat template, and the places that one may come from."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tenuto.core.errors import TemplateError
from tenuto.core.files import StrPath, expand, read_text
from tenuto.text.sandbox import FOR_REQUESTS, SANDBOX

_FOLDER = Path(__file__).with_name("templates")
_TAGS = ["<think>", "</think>"]
# Each name's file, and the variables that it sets. Those of a family are Ollama's renderers' names.
BUILT_IN: dict[str, tuple[str, dict[str, object]]] = {
    **{path.stem: (path.stem, {}) for path in sorted(_FOLDER.glob("*.jinja"))},
    "gemma4": ("families/gemma4", {"large": False}),
    "gemma4-large": ("families/gemma4", {"large": True}),
    "lfm2": ("families/lfm2", {"thinks": False}),
    "lfm2-thinking": ("families/lfm2", {"thinks": _TAGS}),
    "qwen3-coder": ("families/qwen", {"style": "coder", "thinks": False}),
    "qwen3-vl-instruct": ("families/qwen", {"style": "vl", "thinks": False}),
    "qwen3-vl-thinking": ("families/qwen", {"style": "vl", "thinks": _TAGS}),
    "qwen3.5": ("families/qwen", {"style": "3.5", "thinks": _TAGS}),
}


class RefusalError(TemplateError):
    """A template cannot render this conversation, though it may render another."""


@dataclass(frozen=True, slots=True)
class Template:
    """Source in Jinja or Go, and what errors call it."""

    source: str
    name: str = "The chat template"
    for_tools: "Template | None" = None  # takes its place in a conversation with tools
    is_from_request: bool = False

    def check(self) -> None:
        """Raises TemplateError unless the source is valid."""
        self.render(None)

    def render(self, variables: Mapping[str, Any] | None) -> str:
        """Without `variables`, the source is only compiled."""
        sandbox = FOR_REQUESTS if self.is_from_request else SANDBOX
        outcome, text = sandbox.render(self.source, variables)
        if outcome == "rendered":
            return text
        problem = "".join(filter(str.isprintable, " ".join(text.split())))
        if outcome == "refused":
            raise self.refusal(problem)
        raise TemplateError(f"{self.name} {problem}. Give another with --template, or template=.")

    def refusal(self, problem: str) -> RefusalError:
        return RefusalError(
            f"{self.name} {problem}.\n"
            "Change the messages, or give another template with --template, or template=."
        )


def checked(source: str, name: str) -> Template:
    if not _is_source(source):
        raise TemplateError(f"{name} is plain text, with no {{{{ }}}}. Write it in Jinja or Go.")
    (template := Template(source, name)).check()
    return template


def read_template(requested: StrPath) -> Template:
    """A valid template from a built-in's name, a file, or source."""
    text = requested if isinstance(requested, str) else ""
    if text.lower() in BUILT_IN:
        template = built_in(text.lower())
    elif _is_source(text):
        template = Template(text)
    elif (text or isinstance(requested, os.PathLike)) and os.path.lexists(expand(requested)):
        template = _from_file(requested)
    else:
        raise TemplateError(
            f"There is no template {str(requested)!r:.200}. "
            f"Give a Jinja or Go file, or one of: {', '.join(BUILT_IN)}."
        )
    template.check()
    return template


def _from_file(path: StrPath) -> Template:
    """transformers keeps templates in JSON files, whose whole text would pass for Jinja too."""
    source = read_text(path)
    with suppress(ValueError, RecursionError):
        match json.loads(source):
            case {"chat_template": str(template)}:
                source = template
            case _:
                source = ""
    if not _is_source(source):
        raise TemplateError(f"{path} holds no template. Give a file with one chat template.")
    return Template(source, f"The template {path}")


def built_in(name: str) -> Template:
    file, variables = BUILT_IN[name]
    settings = "".join(f"{{%- set {key} = {json.dumps(v)} %}}\n" for key, v in variables.items())
    source = (_FOLDER / f"{file}.jinja").read_text(encoding="utf-8")
    return Template(settings + source, f"The {name} template")


def _is_source(text: str) -> bool:
    return "{{" in text or "{%" in text
