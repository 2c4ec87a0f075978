"""Files that a client uploads in order to create a model, each named after its SHA-256."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from tenuto.core import checks
from tenuto.core.errors import ModelFileError, SettingsError, StorageError
from tenuto.core.events import Report
from tenuto.core.files import atomic_write, delete_old, file_name, writing
from tenuto.core.units import format_bytes
from tenuto.formats.header import Header, read_header, shard_names
from tenuto.store.adapters import peft_recipe
from tenuto.store.purposes import ADAPTER_CONFIG, ADAPTER_WEIGHTS, check_files
from tenuto.store.weights import ADAPTER_FILE_NAME, PLAIN_FILE_NAME, Recipe

KEEP_SECONDS = 24 * 3600
RESERVE_BYTES = 2**28  # disk space that an upload must leave free

_SAFETENSORS = re.compile(r"[\w.-]{1,200}\.safetensors", re.ASCII)


class Blobs:
    def __init__(self, home: Path) -> None:
        self._folder = home / "blobs"

    def has(self, digest: str) -> bool:
        """Whether the blob exists. Asking also renews its lifetime, since it is about to be
        used."""
        try:
            os.utime(self._path(digest))
        except OSError:
            return False
        return True

    @contextmanager
    def receiving(self, digest: str, size_bytes: int = 0) -> Iterator[Callable[[bytes], None]]:
        """Yields a function that takes each chunk. The blob is stored if its digest matches."""
        path, hasher = self._path(digest), hashlib.sha256()
        self.sweep()
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        self._require_space(size_bytes)
        with atomic_write(path) as file:

            def write(chunk: bytes) -> None:
                self._require_space(len(chunk))
                hasher.update(chunk)
                file.write(chunk)

            yield write
            if path.name != f"sha256-{hasher.hexdigest()}":
                raise SettingsError(
                    f"There is a digest mismatch: the upload is sha256:{hasher.hexdigest()}, "
                    f"not {digest}. Send it again."
                )

    def recipe(self, files: Mapping[str, str], quant: str | None) -> Recipe:
        """`files` maps names to digests. They are one GGUF, its shards, or a checkpoint."""
        check_files("The upload", files)
        if any(map(_SAFETENSORS.fullmatch, files)):
            return self._checkpoint_recipe(files, quant)
        projector = next((name for name in files if self._is_projector(files[name])), None)
        names = sorted(files.keys() - {projector})
        if not names or (names[1:] and names != shard_names(names[0])):
            raise SettingsError(
                "files must be one GGUF or all of its shards, perhaps with a projector, or a "
                "safetensors checkpoint with its JSON files."
            )
        first = f"model-00001-of-{len(names):05}.gguf" if names[1:] else PLAIN_FILE_NAME
        shards = dict(zip(shard_names(first), map(files.__getitem__, names), strict=True))
        recipe = self._as_they_are(shards)
        if projector is not None:
            recipe.companions["projector"] = self._as_they_are({PLAIN_FILE_NAME: files[projector]})
        return recipe

    def adapter_recipe(self, files: Mapping[str, str], base: Header) -> Recipe:
        """`files` are one GGUF, or PEFT's two."""
        weights = [name for name in files if name.endswith(".safetensors")]
        if not weights and len(files) == 1:
            return self._as_they_are({ADAPTER_FILE_NAME: next(iter(files.values()))})
        if len(weights) != 1 or ADAPTER_CONFIG not in files:
            raise SettingsError(
                f"adapters must be one GGUF, or {ADAPTER_WEIGHTS} and {ADAPTER_CONFIG}."
            )
        used = {ADAPTER_CONFIG: files[ADAPTER_CONFIG], ADAPTER_WEIGHTS: files[weights[0]]}
        identity = " ".join(map(_hexadecimal, used.values()))
        return peft_recipe(identity, base, lambda folder, _: self._place(used, folder))

    def discard_stored(self, files: Mapping[str, str]) -> None:
        """Deletes the blobs of a stored GGUF, so that removing the model frees its space."""
        if not any(map(_SAFETENSORS.fullmatch, files)):
            for digest in files.values():
                with suppress(OSError):
                    self._path(digest).unlink()

    def sweep(self) -> None:
        """Deletes what nobody has asked for in a day, and what a killed upload has left."""
        delete_old(self._folder.glob("sha256-*"), KEEP_SECONDS)

    def _as_they_are(self, files: Mapping[str, str]) -> Recipe:
        identity = " ".join(map(_hexadecimal, files.values()))  # as a registry's, to share a file
        return Recipe(identity, min(files), lambda target, *_: self._place(files, target.parent))

    def _is_projector(self, digest: str) -> bool:
        with suppress(ModelFileError):
            return read_header(self._path(digest)).architecture == "clip"
        return False

    def _checkpoint_recipe(self, files: Mapping[str, str], quant: str | None) -> Recipe:
        from tenuto.store import convert

        quant = convert.parse_quantization(quant) if quant else None
        # Only these names become paths.
        used = {
            n: d for n, d in files.items() if n in convert.SIDE_FILES or _SAFETENSORS.fullmatch(n)
        }

        def make(target: Path, scratch: Path, report: Report) -> None:
            self._place(used, scratch)
            convert.convert(scratch, target, quant, report)

        identity = sorted((name, _hexadecimal(digest)) for name, digest in used.items())
        return Recipe(f"{identity} {quant}", PLAIN_FILE_NAME, make)

    def _place(self, files: Mapping[str, str], folder: Path) -> None:
        for name, digest in files.items():
            if not self.has(digest):
                raise SettingsError(f"There is no blob {digest}. Upload it to /api/blobs first.")
            target = folder / file_name(name)
            target.parent.mkdir(exist_ok=True)
            target.unlink(missing_ok=True)
            try:
                target.hardlink_to(self._path(digest))
            except OSError:  # a file system without links
                shutil.copyfile(self._path(digest), target)

    def _require_space(self, size_bytes: int) -> None:
        free_bytes = shutil.disk_usage(self._folder).free
        if size_bytes + RESERVE_BYTES > free_bytes:
            raise StorageError(
                f"The disk is too full for this upload: {format_bytes(free_bytes)} is free. "
                "Free some space, or set TENUTO_HOME to another disk."
            )

    def _path(self, digest: str) -> Path:
        return self._folder / f"sha256-{_hexadecimal(digest)}"


def _hexadecimal(digest: object) -> str:
    if isinstance(digest, str) and re.fullmatch(r"sha256[:-][0-9a-fA-F]{64}", digest):
        return digest[-64:].lower()
    raise checks.invalid("A digest", digest, "sha256: and 64 hexadecimal digits")
