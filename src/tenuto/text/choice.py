"""Which chat template a model gets."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

from tenuto.core.errors import TemplateError
from tenuto.core.events import Notice, Report
from tenuto.core.files import StrPath
from tenuto.core.vocabulary import Vocabulary
from tenuto.text.markup import capabilities
from tenuto.text.template import BUILT_IN, Template, built_in, read_template

_KEY = "tokenizer.chat_template"
_LARGE_GEMMA4_WIDTH = 2816  # the 12B, the 26B and the 31B are at least so wide
# The format of a model that has no template, by the markers that its vocabulary must all have.
_BY_MARKERS = {
    "llama3": ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    "gemma4": ("<|turn>", "<turn|>"),
    "gemma": ("<start_of_turn>", "<end_of_turn>"),
    "chatml": ("<|im_start|>", "<|im_end|>"),
    "phi3": ("<|user|>", "<|assistant|>", "<|end|>"),
}
_BY_NAME = {
    "zephyr": "zephyr",
    "vicuna": "vicuna",
    "alpaca": "alpaca",
    "mistral": "mistral",
    "mixtral": "mistral",
}


class Stored(Protocol):
    """What a store records of a model's template."""

    @property
    def template(self) -> str | None: ...
    @property
    def ollama_template(self) -> str | None: ...
    @property
    def renderer(self) -> str | None: ...


def choose_template(
    stored: Stored,
    metadata: Mapping[str, Any],
    vocabulary: Vocabulary,
    report: Report,
    requested: StrPath | None = None,
) -> Template:
    """The one that is requested, else the model's, else the likeliest built-in."""
    if requested is not None:
        return read_template(requested)
    if template := template_of(stored, metadata, report):
        return template
    if stored.renderer:
        return _Lacking("", f"Ollama's renderer {stored.renderer!r:.40}")
    name = _guess(metadata, vocabulary)
    report(
        Notice(
            f"This model has no chat template, so chats use the built-in {name}. "
            "If its answers look wrong, choose another with --template, or template=."
        )
    )
    return built_in(name)


def template_of(stored: Stored, metadata: Mapping[str, Any], report: Report) -> Template | None:
    """None is checked yet: a model with a broken template can still complete text."""
    if stored.template:
        return Template(stored.template)
    if (name := (stored.renderer or "").removesuffix("-small")) in BUILT_IN:
        width = metadata.get("gemma4.embedding_length")
        is_large = isinstance(width, int) and width >= _LARGE_GEMMA4_WIDTH
        return built_in("gemma4-large" if stored.renderer == "gemma4" and is_large else name)
    own = _in_file(metadata)
    if stored.renderer or not stored.ollama_template:
        return own
    ollamas = Template(stored.ollama_template, "The template in the model's manifest")
    if own and (more := set(capabilities(own))) > (less := set(capabilities(ollamas))):
        lacking = " or ".join(sorted(more - less))
        report(Notice(f"The model's Go template has no {lacking}, so its Jinja one is used."))
        return own
    return ollamas


def _in_file(metadata: Mapping[str, Any]) -> Template | None:
    usual, for_tools = (_named(metadata, key) for key in (_KEY, f"{_KEY}.tool_use"))
    return replace(usual, for_tools=for_tools) if usual else for_tools


def _named(metadata: Mapping[str, Any], key: str) -> Template | None:
    source = metadata.get(key)
    if not (isinstance(source, str) and source.strip()):
        return None
    return built_in(source) if source in BUILT_IN else Template(source, "The model's chat template")


class _Lacking(Template):
    """Stands for a format that is code in Ollama, and that the model's file does not describe."""

    def render(self, variables: Mapping[str, Any] | None) -> str:
        raise TemplateError(
            f"This model needs {self.name}, which Tenuto lacks. Give its chat_template.jinja from "
            "Hugging Face with --template, or template=, or pull its GGUF from there."
        )


def _guess(metadata: Mapping[str, Any], vocabulary: Vocabulary) -> str:
    model_name, markers = str(metadata.get("general.name", "")).lower(), vocabulary.markers
    clues = [name for name, own in _BY_MARKERS.items() if all(one in markers for one in own)]
    clues += [name for word, name in _BY_NAME.items() if word in model_name]
    if metadata.get("general.architecture") == "llama":
        clues.append("llama2")
    return clues[0] if clues else "plain"
