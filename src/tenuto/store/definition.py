"""What a new model adds to the weights that it is made from, in Ollama's terms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tenuto.core import checks
from tenuto.core.events import Notice, Report
from tenuto.core.messages import parse_messages, valid_text
from tenuto.core.options import LoadOptions
from tenuto.core.settings import Settings
from tenuto.store import local, ollama
from tenuto.store.entry import ModelEntry
from tenuto.text.template import checked

# Ollama's options that mean nothing here, or that the machine decides and not the model.
_WITHOUT_EFFECT = frozenset({
    "draft_num_predict", "f16_kv", "logits_all", "low_vram", "main_gpu", "mirostat", "mirostat_eta",
    "mirostat_tau", "num_batch", "num_gpu", "num_keep", "num_thread", "numa", "penalize_newline",
    "tfs_z", "typical_p", "use_mlock", "use_mmap", "vocab_only",
})  # fmt: skip


@dataclass(frozen=True)
class Definition:
    """A field that is None, or a parameter that is missing, is inherited from the base model."""

    system: str | None = None
    template: str | None = None  # in Jinja or Go
    renderer: str | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)
    messages: Sequence[Mapping[str, Any]] | None = None
    license: str | None = None
    adapter: str | Mapping[str, str] | None = None  # a reference, or uploads' digests by name
    projector: str | None = None  # a path

    def checked(self, report: Report) -> "Definition":
        """A validated copy, with Tenuto's parameter names and none that have no effect."""
        texts = {"system": self.system, "template": self.template, "license": self.license}
        for name, text in texts.items():
            if not isinstance(text, str | None):
                raise checks.invalid(name, text, "text")
        messages = self.messages and [m.as_dict() for m in parse_messages(self.messages)]
        return replace(
            self,
            system=self.system and valid_text(self.system),
            template=_template(self.template, report),
            renderer=self.renderer and valid_text(self.renderer),
            parameters=_parameters(self.parameters, report),
            messages=messages,
            license=self.license and valid_text(self.license),
        )

    def applied(self, base: ModelEntry, name: str) -> ModelEntry:
        """The entry of a new model made from `base`. Call `checked` first."""
        parameters = {**base.parameters, **self.parameters}
        return replace(
            base,
            name=name,
            created=True,
            team_file=None,
            adapter_source=None,
            projector=local.projector_at(self.projector) if self.projector else base.projector,
            context=parameters.pop("num_ctx", base.context),
            parameters=parameters,
            system=base.system if self.system is None else self.system or None,
            template=self.template or (None if self.renderer else base.template),
            renderer=self.renderer or base.renderer,
            messages=base.messages if self.messages is None else tuple(self.messages),
            license=self.license or base.license,
        )


def _template(source: str | None, report: Report) -> str | None:
    if source and ollama.NO_TEMPLATE.fullmatch(source):
        report(Notice("The TEMPLATE is Ollama's blank one. The model's own template is used."))
    elif source:
        return checked(valid_text(source), "The TEMPLATE").source
    return None


def _parameters(options: Mapping[str, Any], report: Report) -> dict[str, Any]:
    parameters = {}
    for option, value in options.items():
        if option in _WITHOUT_EFFECT:
            report(Notice(f"The parameter {option} has no effect in Tenuto, and is left out."))
        elif value is not None:
            whole = isinstance(value, float) and value.is_integer()
            parameters[ollama.SETTING_NAMES.get(option, option)] = int(value) if whole else value
    if parameters.get("max_tokens") == -2:  # "until the context is full", as -1 is here
        parameters["max_tokens"] = -1
    if "num_ctx" in parameters:
        LoadOptions(context=parameters["num_ctx"])
    Settings().updated({name: value for name, value in parameters.items() if name != "num_ctx"})
    return parameters
