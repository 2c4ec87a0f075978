"""`tenuto show`."""

import json
import sys
from typing import Annotated, Any

from tenuto.api.display import printable
from tenuto.cli.options import Json, argument, option
from tenuto.core.errors import SettingsError, TemplateError
from tenuto.core.team import Specialist
from tenuto.core.units import format_bytes


def command(
    model: Annotated[str, argument("MODEL", "A name from `tenuto list`, or a file.")],
    template: Annotated[bool, option("--template", "Print only its chat template.")] = False,
    modelfile: Annotated[bool, option("--modelfile", "Print it as a Modelfile.")] = False,
    parameters: Annotated[bool, option("--parameters", "Print only its parameters.")] = False,
    system: Annotated[bool, option("--system", "Print only its system prompt.")] = False,
    license_only: Annotated[bool, option("--license", "Print only its license.")] = False,
    as_json: Json = False,
) -> None:
    """Show what a model on this machine is, and where it is."""
    from tenuto.formats.header import read_header
    from tenuto.store import Store
    from tenuto.store.modelfile import write_modelfile, write_parameters
    from tenuto.store.summary import describe

    if template + modelfile + parameters + system + license_only > 1:
        raise SettingsError(
            "Give only one of --template, --modelfile, --parameters, --system and --license."
        )
    store = Store()
    entry = store.find(model)
    if entry is None:
        raise store.not_here(model)
    facts = describe(entry, read_header(entry.path))
    if template and not facts["template"] and not as_json:
        raise TemplateError(f"{entry.name} has no template. Add one with `tenuto pull --template`.")
    is_file = bool(entry.owner == "user" or entry.team_file) and store.find(entry.name) != entry
    base = (entry.team_file or entry.source) if is_file else entry.name
    parts = [
        (as_json, json.dumps(facts, indent=2)),
        (template, str(facts["template"]).removesuffix("\n")),
        (modelfile, write_modelfile(entry, base).rstrip("\n")),
        (parameters, write_parameters(entry)),
        (system, entry.system),
        (license_only, entry.license),
    ]
    if text := next((text for wanted, text in parts if wanted), _as_text(facts)):
        print(text if modelfile and not sys.stdout.isatty() else printable(text))  # to be read back


def _as_text(facts: dict[str, Any]) -> str:
    lines = {
        "name": facts["name"],
        "architecture": facts["architecture"],
        "parameters": facts["parameter_size"],
        "quantization": facts["quantization"],
        "size": format_bytes(facts["size_bytes"]),
        "context length": facts["context_length"],
        "default context": facts["context"],
        "template": facts["template_source"] or "none",
        "system": facts["system"],
        **{name: json.dumps(value) for name, value in facts["parameters"].items()},
        **(_team_lines(facts) if facts["team"] else {}),
        "source": facts["source"],
        "path": "\n".join(facts["paths"]),
    }
    width = max(map(len, lines)) + 2
    return "\n".join(
        label.ljust(width) + str(value).replace("\n", "\n" + " " * width)
        for label, value in lines.items()
        if value is not None
    )


def _team_lines(facts: dict[str, Any]) -> dict[str, str | None]:
    from tenuto.store.teams import settings_of

    team = settings_of(facts["team"])
    rule = team.cascade
    return {
        "draft": facts["team"].get("draft"),
        "cascade": rule
        and f"{', '.join(rule.small)} "
        f"(threshold {rule.threshold:g}, plausibility {rule.plausibility:g})",
        "specialists": "\n".join(map(_specialty, team.specialists)) or None,
        "made from": facts["parent"],
        "team file": facts["team_file"],
    }


def _specialty(one: Specialist) -> str:
    examples = f" (examples: {len(one.examples)})" if one.examples else ""
    return f"{one.model} for {one.topic or 'a topic of its own'}{examples}"
