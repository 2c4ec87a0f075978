"""The header that a model has or would have, wherever it is. No weights are fetched."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import httpx

from tenuto.core.errors import DownloadError, ModelFileError, UnsupportedModelError
from tenuto.core.events import Progress, Report
from tenuto.core.files import file_name
from tenuto.diagnose.plan.checkpoints import Shapes, header_after_conversion
from tenuto.formats.header import Header, read_header, shard_names
from tenuto.store import Store, convert, hub, registry, teams, url
from tenuto.store.builds import choose, names_quantization
from tenuto.store.convert.checkpoint import SafetensorsCheckpoint, parse_header
from tenuto.store.download import RemoteFile
from tenuto.store.http import DownloadSite
from tenuto.store.matching import has_quantization
from tenuto.store.ollama import Manifest
from tenuto.store.references import (
    HubName,
    OllamaName,
    Url,
    is_team_file,
    parse_name,
    parse_reference,
)
from tenuto.store.sources import fixed_quantization
from tenuto.store.team_file import read_team

_FIRST_BYTES = 2**18
_MOST_BYTES = 2**27


@dataclass(frozen=True, slots=True)
class Subject:
    """The header has no paths unless the model is on this machine."""

    name: str
    header: Header
    context: int | None = None  # its own default
    obstacle: str | None = None  # to running it as it is


def find_subject(ref: str, quant: str | None, report: Report) -> Subject:
    reference, entry = parse_reference(ref), Store().find(ref)
    if entry and (not quant or has_quantization(entry, quant)):
        return Subject(entry.name, read_header(teams.main_alone(entry, report).path), entry.context)
    if is_team_file(reference):
        return find_subject(read_team(reference).model, quant, report)
    if entry and not isinstance(reference, Path):  # another quantization comes from its source
        reference = parse_name(entry.source) or parse_reference(entry.source)
    if isinstance(reference, HubName):
        return _on_hub(reference, quant, report)
    if isinstance(reference, Path):
        return _in_folder(reference, quant)
    named = reference.tag if isinstance(reference, OllamaName) else reference.file_name
    if quant and not names_quantization(named, quant):
        raise fixed_quantization(reference)
    if isinstance(reference, Url):
        return _at_url(reference, report)
    return _in_registry(reference, report)


def _in_folder(folder: Path, quant: str | None) -> Subject:
    if quant and (build := choose((path.name for path in folder.glob("*")), quant)):
        return Subject(build, read_header(folder / build))
    if not (folder / "config.json").exists():
        raise fixed_quantization(folder)
    checkpoint = SafetensorsCheckpoint(folder)
    config = checkpoint.read_json("config.json")
    obstacle = _obstacle(config)
    shapes = {name: tensor.shape for name, tensor in checkpoint.tensors().items()}
    return Subject(folder.name, header_after_conversion(config, shapes, quant), None, obstacle)


def _on_hub(name: HubName, quant: str | None, report: Report) -> Subject:
    wanted = quant or name.tag
    with hub.connect(name, str(name)) as (server, address):
        repository = hub.Repository(server, address, name)
        files = repository.files
        if path := choose(files, wanted):
            shards = repository.require(shard_names(path))
            return Subject(str(name), _read_remote(server, shards, report))
        obstacle = None
        try:
            repository.recipe(wanted, report)  # refuses what a pull would, with the way out
        except UnsupportedModelError as error:
            if "config.json" not in files or isinstance(error.__cause__, convert.PrequantizedError):
                raise
            obstacle = str(error)
        config = server.json(files["config.json"].url)
        shapes: dict[str, tuple[int, ...]] = {}
        for file in repository.require(repository.weight_paths()):
            report(Progress(f"Reading the headers of {name}", 0, None))
            shapes |= _read_shapes(server, file)
        report(Progress(f"Reading the headers of {name}", 0, 0))
    return Subject(str(name), header_after_conversion(config, shapes, wanted), None, obstacle)


def _at_url(reference: Url, report: Report) -> Subject:
    with closing(DownloadSite(reference.file_name)) as server:
        names = shard_names(reference.file_name)
        files = [url.probe(server, url.shard_url(reference, name), name)[0] for name in names]
        return Subject(reference.file_name, _read_remote(server, files, report))


def _in_registry(name: OllamaName, report: Report) -> Subject:
    with registry.registry_recipe(name, report) as recipe:  # refuses what a pull would
        context = recipe.details.get("context")
    address = (os.environ.get("TENUTO_REGISTRY") or registry.DEFAULT_ADDRESS).rstrip("/")
    base = f"{address}/v2/{name.namespace}/{name.model}"
    with closing(DownloadSite(str(name), auth=registry.AnonymousToken())) as server:
        data = server.read(f"{base}/manifests/{name.tag}", {"Accept": registry.MANIFEST_TYPE})
        layer = Manifest.parse(str(name), data).weights()
        file = RemoteFile(registry.blob_url(base, layer), "model.gguf", layer.size_bytes)
        return Subject(str(name), _read_remote(server, [file], report), context)


def _obstacle(config: Mapping[str, object]) -> str | None:
    try:
        convert.check_config(config)
    except convert.PrequantizedError:
        raise  # its tensors do not have their true shapes
    except UnsupportedModelError as error:
        return str(error)
    return None


def _read_remote(server: DownloadSite, files: list[RemoteFile], report: Report) -> Header:
    """A GGUF does not say how long its header is. So its start goes into a file, and is doubled for
    as long as the parser complains of that file."""
    task = f"Reading the header of {server.subject}"
    with tempfile.TemporaryDirectory() as folder:
        copies = {Path(folder, file_name(file.name)): file for file in files}
        sizes = {path: _size_of(file) for path, file in copies.items()}
        fetched = {path: _extend(server, file, path, 0) for path, file in copies.items()}
        while True:
            report(Progress(task, sum(fetched.values()), None))
            try:
                header = read_header(next(iter(copies)), sizes)
                break
            except ModelFileError as error:
                path = next((path for path in copies if str(path) in str(error)), None)
                if not (path and _may_go_on(path, sizes[path])):
                    raise ModelFileError(str(error).replace(folder + os.sep, "")) from None
                fetched[path] = _extend(server, copies[path], path, fetched[path])
    report(Progress(task, sum(fetched.values()), sum(fetched.values())))
    return replace(header, paths=())


def _size_of(file: RemoteFile) -> int:
    if file.size_bytes is None or file.size_bytes < 1:
        raise DownloadError(f"The server gives no size for {file.name}. Pull it, and plan then.")
    return file.size_bytes


def _may_go_on(path: Path, whole_bytes: int) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF" and path.stat().st_size < min(whole_bytes, _MOST_BYTES)


def _extend(server: DownloadSite, file: RemoteFile, path: Path, done_bytes: int) -> int:
    end = min(_size_of(file), max(2 * done_bytes, _FIRST_BYTES))
    with path.open("ab") as copy:
        copy.write(_read_range(server, file, done_bytes, end))
    return end


def _read_shapes(server: DownloadSite, file: RemoteFile) -> Shapes:
    with server.parsing():
        tensors = parse_header(Path(file.name), partial(_read_range, server, file))
    return {tensor.name: tensor.shape for tensor in tensors}


def _read_range(server: DownloadSite, file: RemoteFile, start: int, end: int) -> bytes:
    """A server that ignores the range sends the whole file, and is left at `end`."""
    if end > (file.size_bytes or end):
        raise ModelFileError(f"{file.name} is cut off or damaged. Choose another repository.")
    data = bytearray()
    with server.stream(file.url, {"Range": f"bytes={start}-{end - 1}"}) as reply:
        offset = start if reply.status_code == httpx.codes.PARTIAL_CONTENT else 0
        for chunk in reply.iter_bytes():
            data += chunk
            if offset + len(data) >= end:
                return bytes(data[start - offset : end - offset])
    raise DownloadError(f"The server sent only a part of {file.name}'s header. Try again.")
