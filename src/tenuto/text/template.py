"""Chat templates, and which one a model gets."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tenuto.core.errors import TemplateError
from tenuto.core.events import Notice, Report
from tenuto.core.files import StrPath, expand, read_text
from tenuto.core.vocabulary import Vocabulary
from tenuto.text.sandbox import SANDBOX

BUILT_IN = {
    path.stem: path for path in sorted(Path(__file__).with_name("templates").glob("*.jinja"))
}

# Clues to the format of a model that has no template, strongest first.
_BY_MARKER = {
    "<|start_header_id|>": "llama3",
    "<start_of_turn>": "gemma",
    "<|im_start|>": "chatml",
    "<|end|>": "phi3",
}
_BY_NAME = {
    "zephyr": "zephyr",
    "vicuna": "vicuna",
    "alpaca": "alpaca",
    "mistral": "mistral",
    "mixtral": "mistral",
}


class RefusalError(TemplateError):
    """A template cannot render this conversation, though it may render another."""


@dataclass(frozen=True, slots=True)
class Template:
    """Jinja source, and what errors call it."""

    source: str
    name: str = "The chat template"

    def check(self) -> None:
        """Raises TemplateError unless the source is valid Jinja."""
        self.render(None)

    def render(self, variables: Mapping[str, Any] | None) -> str:
        """Without `variables`, the source is only compiled."""
        outcome, text = SANDBOX.render(self.source, variables)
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


def choose_template(
    requested: StrPath | None,
    metadata: Mapping[str, Any],
    vocabulary: Vocabulary,
    report: Report,
) -> Template:
    """The template that the user asked for, else the model's own, else the likeliest built-in."""
    if requested is not None:
        return read_template(requested)
    own = metadata.get("tokenizer.chat_template")
    if isinstance(own, str) and own.strip():
        # Not checked yet: a model with a broken template can still complete text.
        return _built_in(own) if own in BUILT_IN else Template(own, "The model's chat template")
    name = _guess(metadata, vocabulary)
    report(
        Notice(
            f"This model has no chat template, so chats use the built-in {name}. "
            "If its answers look wrong, choose another with --template, or template=."
        )
    )
    return _built_in(name)


def read_template(requested: StrPath) -> Template:
    """A valid template from a built-in's name, a file, or Jinja source."""
    text = requested if isinstance(requested, str) else ""
    if text.lower() in BUILT_IN:
        template = _built_in(text.lower())
    elif _is_jinja(text):
        template = Template(text)
    elif (text or isinstance(requested, os.PathLike)) and os.path.lexists(expand(requested)):
        template = _from_file(requested)
    else:
        raise TemplateError(
            f"There is no template {str(requested)!r:.200}. "
            f"Give a Jinja file, or one of: {', '.join(BUILT_IN)}."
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
    if not _is_jinja(source):
        raise TemplateError(f"{path} holds no Jinja. Give a file with one chat template.")
    return Template(source, f"The template {path}")


def _built_in(name: str) -> Template:
    return Template(BUILT_IN[name].read_text(encoding="utf-8"), f"The {name} template")


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _guess(metadata: Mapping[str, Any], vocabulary: Vocabulary) -> str:
    model_name = str(metadata.get("general.name", "")).lower()
    clues = [name for marker, name in _BY_MARKER.items() if marker in vocabulary.markers]
    clues += [name for word, name in _BY_NAME.items() if word in model_name]
    if metadata.get("general.architecture") == "llama":
        clues.append("llama2")
    return clues[0] if clues else "plain"
