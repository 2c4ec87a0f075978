"""The header that a model has or would have, wherever it is. No weights are fetched."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import httpx

from tenuto.core.errors import DownloadError, ModelFileError, UnsupportedModelError
from tenuto.core.events import Progress, Report
from tenuto.diagnose.plan.checkpoints import header_after_conversion
from tenuto.formats.header import Header, read_header
from tenuto.store import Store, convert, hub, teams
from tenuto.store.builds import choose, has_quantization
from tenuto.store.convert.checkpoint import SafetensorsCheckpoint, parse_header
from tenuto.store.download import DownloadRecipe, RemoteFile
from tenuto.store.http import DownloadSite
from tenuto.store.references import HubName, is_team_file, parse_name, parse_reference
from tenuto.store.sources import fixed_quantization, recipe_for
from tenuto.store.team_file import read_team

_FIRST_BYTES = 2**18
_MOST_BYTES = 2**27


@dataclass(frozen=True, slots=True)
class Subject:
    """The model to plan. Its header has no paths unless the model is on this machine."""

    name: str
    header: Header
    context: int | None = None  # the default that is stored with the model
    obstacle: str | None = None  # why Tenuto cannot run it as it is


def find_subject(ref: str, quant: str | None, report: Report) -> Subject:
    reference, entry = parse_reference(ref), Store().find(ref)
    if entry and (not quant or has_quantization(entry.path, quant)):
        return Subject(entry.name, read_header(teams.main_alone(entry, report).path), entry.context)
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
    shapes = {name: tensor.shape for name, tensor in checkpoint.tensors().items()}
    return Subject(folder.name, header_after_conversion(config, shapes, quant), None, obstacle)


def _on_hub(name: HubName, quant: str | None, report: Report) -> Subject:
    wanted = quant or name.tag
    with hub.Repository(name, str(name)) as repository:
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
        shapes: dict[str, tuple[int, ...]] = {}
        for file in repository.require(repository.weight_paths()):
            report(Progress(f"Reading the headers of {name}", 0, None))
            with repository.parsing():
                tensors = parse_header(Path(file.name), _RemoteStart(repository, file))
            shapes |= {tensor.name: tensor.shape for tensor in tensors}
        report(Progress(f"Reading the headers of {name}", 0, 0))
    return Subject(str(name), header_after_conversion(config, shapes, wanted), None, obstacle)


def _downloadable(recipe: DownloadRecipe, report: Report) -> Subject:
    task = f"Reading the header of {recipe.server.subject}"

    def tell(*, done: bool = False) -> None:
        fetched_bytes = sum(len(file.fetched) for file in opened.values())
        report(Progress(task, fetched_bytes, fetched_bytes if done else None))

    opened = {
        Path(f.name): _RemoteStart(recipe.server, f, _FIRST_BYTES, tell) for f in recipe.files
    }
    header = replace(read_header(Path(recipe.file_name), opened), paths=())
    tell(done=True)
    return Subject(recipe.server.subject, header, recipe.details.get("context"))


@dataclass
class _RemoteStart:
    """A remote file whose header is read. The length of that is unknown, so whenever more is
    needed, at least twice as much is fetched."""

    server: DownloadSite
    file: RemoteFile
    first_bytes: int = 0
    on_fetch: Callable[[], None] = lambda: None
    fetched: bytes = b""
    position: int = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            if self.file.size_bytes is None or self.file.size_bytes < 1:
                raise DownloadError(
                    f"The server gives no size for {self.file.name}. Pull it, and plan then."
                )
            offset += self.file.size_bytes
        self.position = offset
        return self.position

    def read(self, size_bytes: int) -> bytes:
        start, end = self.position, self.position + size_bytes
        if end > len(self.fetched):
            limit = min(self.file.size_bytes or end, _MOST_BYTES)
            if end > limit:
                raise ModelFileError(
                    f"{self.file.name} is cut off or damaged. Choose another repository."
                )
            wanted = min(limit, max(end, 2 * len(self.fetched), self.first_bytes))
            self.fetched += _read_range(self.server, self.file, len(self.fetched), wanted)
            self.on_fetch()
        self.position = end
        return self.fetched[start:end]


def _read_range(server: DownloadSite, file: RemoteFile, start: int, end: int) -> bytes:
    """Bytes `start` to `end` of a file, even from a server that ignores ranges."""
    data = bytearray()
    with server.stream(file.url, {"Range": f"bytes={start}-{end - 1}"}) as reply:
        offset = start if reply.status_code == httpx.codes.PARTIAL_CONTENT else 0
        for chunk in reply.iter_bytes():
            data += chunk
            if offset + len(data) >= end:
                return bytes(data[start - offset : end - offset])
    raise DownloadError(f"The server sent only a part of {file.name}'s header. Try again.")
