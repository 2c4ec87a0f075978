"""The user's own files and folders. They are only ever read."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from tenuto.core.errors import ModelNotFoundError, NotAModelError, SettingsError, StorageError
from tenuto.core.files import StrPath, expand, read_text
from tenuto.formats.header import read_header
from tenuto.store.builds import builds, candidates, choose, family, projectors
from tenuto.store.entry import ModelEntry
from tenuto.store.purposes import ADAPTER_CONFIG, check_files
from tenuto.store.references import name_from_file
from tenuto.store.weights import PLAIN_FILE_NAME, Recipe


def file_entry(path: Path, quant: str | None = None) -> ModelEntry | None:
    """The GGUF that `path` is or holds. None for a folder that has to be converted."""
    try:
        if not path.exists():
            raise ModelNotFoundError(f"There is no file or folder {path}. Check the path.")
        names = [child.name for child in path.iterdir()] if path.is_dir() else None
    except (OSError, ValueError) as error:
        raise StorageError(
            f"Cannot read {str(path)!r:.200}. Check the path and its permissions."
        ) from error
    if names is not None:
        if not choose(names, None):
            check_files(str(path), names, lambda: json.loads(read_text(path / ADAPTER_CONFIG)))
        if "config.json" in names and any(name.endswith(".safetensors") for name in names):
            return None
        if chosen := _model_among(path, candidates(names, quant)):
            path /= chosen
        elif "config.json" in names:
            return None  # the converter says what is wrong with it
        else:
            raise ModelNotFoundError(
                f"{path} holds no {quant or 'GGUF'} file and no config.json. Give a model's folder."
            )
    path = read_header(path).paths[0]
    return ModelEntry(
        name_from_file(path.name),
        path,
        source=str(path),
        owner="user",
        projector=_projector_beside(path),
    )


def projector_at(given: StrPath) -> Path:
    header = read_header(expand(given).absolute())
    if header.architecture != "clip":
        raise SettingsError(f"{given} is not a projector. Give the model's mmproj file.")
    return header.paths[0]


def _projector_beside(model: Path) -> Path | None:
    """In a folder of several models, it must be named after this one."""
    with suppress(OSError):
        names = [path.name for path in model.parent.iterdir()]
        own = family(model.name)
        is_alone = all(family(name) == own for name in builds(names))
        for name in projectors(names):
            if name != model.name and (family(name) == own or (is_alone and not family(name))):
                return model.with_name(name)
    return None


def _model_among(folder: Path, names: list[str]) -> str | None:
    """The first that is no draft head, projector or the like, else simply the first."""
    for name in names if names[1:] else ():
        from tenuto.backend.unsupported import check_is_model

        with suppress(NotAModelError):
            check_is_model(read_header(folder / name), name)
            return name
    return next(iter(names), None)


def fingerprint(folder: Path) -> str:
    """A hash that changes whenever a checkpoint's files do, as in training."""
    files = [
        (path.name, path.stat().st_size, path.stat().st_mtime_ns)
        for path in [*sorted(folder.iterdir()), folder / "1_Pooling/config.json"]
        if path.suffix in (".safetensors", ".json", ".jinja", ".model") and path.is_file()
    ]
    return hashlib.sha256(repr(files).encode()).hexdigest()


def folder_recipe(folder: Path, quant: str | None) -> Recipe:
    from tenuto.store import convert

    quant = convert.parse_quantization(quant) if quant else None
    state = fingerprint(folder)
    return Recipe(
        identity=f"{str(folder)!r} {state} {quant}",
        file_name=PLAIN_FILE_NAME,
        make=lambda target, _, report: convert.convert(folder, target, quant, report),
        details={"fingerprint": state},
    )
