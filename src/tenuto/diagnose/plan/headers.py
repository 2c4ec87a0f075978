"""The header that a model has or would have, wherever it is. No weights are fetched."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tenuto.core.errors import UnsupportedModelError
from tenuto.core.events import Progress, Report
from tenuto.diagnose.plan.checkpoints import (
    estimated_header,
    header_after_conversion,
    projector_after_conversion,
)
from tenuto.formats.header import Header, read_header
from tenuto.hosting.prepared import encoder_bytes_of
from tenuto.memory.encoder import encoder_bytes
from tenuto.store import Store, convert, hub, teams
from tenuto.store.builds import choose, has_quantization
from tenuto.store.convert.architectures import is_bert
from tenuto.store.convert.checkpoint import SafetensorsCheckpoint, StoredTensor, parse_header
from tenuto.store.download import DownloadRecipe
from tenuto.store.references import (
    HubName,
    check_host,
    is_team_file,
    only_name,
    parse_name,
    parse_reference,
)
from tenuto.store.remote_header import RemoteStart, remote_header
from tenuto.store.sources import fixed_quantization, recipe_for
from tenuto.store.team_file import read_team


@dataclass(frozen=True, slots=True)
class Subject:
    """The model to plan. Its header has no paths unless the model is on this machine."""

    name: str
    header: Header
    context: int | None = None  # the default that is stored with the model
    obstacle: str | None = None  # why Tenuto cannot run it as it is
    encoder_bytes: int = 0


def find_subject(
    ref: str, quant: str | None, report: Report, *, names_only: bool = False
) -> Subject:
    """`names_only` is for a stranger's reference, as in `Store`."""
    reference = only_name(ref) if names_only else parse_reference(ref)
    entry = Store(names_only=names_only).find(ref)
    if names_only and not entry:
        check_host(reference)
    if entry and (not quant or has_quantization(entry.path, quant)):
        header = read_header(teams.main_alone(entry, report).path)
        return Subject(entry.name, header, entry.context, None, encoder_bytes_of(entry, header))
    if is_team_file(reference):
        return find_subject(read_team(reference).model, quant, report)
    if entry and not isinstance(reference, Path):  # another quantization comes from its source
        reference = parse_name(entry.source) or parse_reference(entry.source)
    if isinstance(reference, HubName):
        return _on_hub(reference, quant, report)
    if isinstance(reference, Path):
        return _in_folder(reference, quant)
    with recipe_for(reference, quant, report) as recipe:
        assert isinstance(recipe, DownloadRecipe)
        return _downloadable(recipe, report)


def _in_folder(folder: Path, quant: str | None) -> Subject:
    if quant and (build := choose((path.name for path in folder.glob("*")), quant)):
        return Subject(build, read_header(folder / build))
    if not (folder / "config.json").exists():
        raise fixed_quantization(folder)
    checkpoint = SafetensorsCheckpoint(folder)
    config = checkpoint.read_json("config.json")
    obstacle = None
    try:
        convert.check_config(config)
    except convert.PrequantizedError:
        raise  # its tensors do not have their true shapes
    except UnsupportedModelError as error:
        obstacle = str(error)
    return _checkpoint(folder.name, config, checkpoint.tensors(), quant, obstacle)


def _checkpoint(
    name: str,
    config: Mapping[str, Any],
    stored: Mapping[str, StoredTensor],
    quant: str | None,
    obstacle: str | None,
) -> Subject:
    make = estimated_header if obstacle or is_bert(config) else header_after_conversion
    projector = None if obstacle else projector_after_conversion(config, stored, quant)
    images_bytes = encoder_bytes(projector) if projector else 0
    return Subject(name, make(config, stored, quant), None, obstacle, images_bytes)


def _on_hub(name: HubName, quant: str | None, report: Report) -> Subject:
    wanted = quant or name.tag
    with hub.Repository(name, str(name), report) as repository:
        obstacle = None
        try:
            recipe = repository.recipe(wanted)  # refuses what a pull would, with the way out
        except UnsupportedModelError as error:
            is_prequantized = isinstance(error.__cause__, convert.PrequantizedError)
            if is_prequantized or "config.json" not in repository.files:
                raise
            obstacle = str(error)
        else:
            if isinstance(recipe, DownloadRecipe):
                return _downloadable(recipe, report)
        config = repository.read_json("config.json")
        stored: dict[str, StoredTensor] = {}
        for file in repository.require(repository.weight_paths()):
            report(Progress(f"Reading the headers of {name}", 0, None))
            with repository.parsing():
                tensors = parse_header(Path(file.name), RemoteStart(repository, file))
            stored |= {tensor.name: tensor for tensor in tensors}
        report(Progress(f"Reading the headers of {name}", 0, 0))
    return _checkpoint(str(name), config, stored, wanted, obstacle)


def _downloadable(recipe: DownloadRecipe, report: Report) -> Subject:
    header = recipe.header or remote_header(recipe.server, recipe.files, report)
    projector, context = recipe.companions.get("projector"), recipe.details.get("context")
    own = projector.header if isinstance(projector, DownloadRecipe) else None
    return Subject(recipe.server.subject, header, context, None, encoder_bytes(own or header))
