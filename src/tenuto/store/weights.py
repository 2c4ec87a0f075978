"""The GGUF files that Tenuto owns, in folders named after what they were made from.

    partial/KEY/model/ --one rename--> weights/KEY/

So a folder under weights/ is whole, and names that mean the same bytes share it. Whoever changes
either folder holds the key's lock. A pull holds it until its record is written, and only folders
that no record mentions are deleted, so a sweep cannot take what a pull is about to name.
"""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tenuto.core.errors import ModelFileError, StorageError, UnsupportedModelError
from tenuto.core.events import Notice, Report
from tenuto.core.files import atomic_write, writing
from tenuto.formats.header import read_header

if TYPE_CHECKING:
    from filelock import BaseFileLock

PLAIN_FILE_NAME = "model.gguf"  # a name such as Llama-fp16 would be read as its quantization
PROJECTOR_FILE_NAME = "mmproj.gguf"  # which a conversion writes beside the model
ADAPTER_FILE_NAME = "adapter.gguf"
KEEP_PARTIAL_SECONDS = 7 * 24 * 3600

_KEY = "[0-9a-f]" * 32


@dataclass
class Recipe:
    """How to make a model's files.

    `make(target, scratch, report)` writes the GGUF `target`, and its other shards beside it. After
    an interruption it is called again, with all that it left there and in the folder `scratch`.
    """

    identity: str  # equal only for recipes that make the same bytes
    file_name: str
    make: Callable[[Path, Path, Report], object]
    details: Mapping[str, Any] = field(default_factory=dict)  # fields of its `ModelEntry`
    companions: dict[str, "Recipe"] = field(default_factory=dict)  # its other files, likewise


class StoredWeights:
    def __init__(self, home: Path) -> None:
        self._whole = home / "weights"
        self._partial = home / "partial"
        self._locks = home / "locks"
        self._spared: set[str] = set()  # the next sweep skips these, so that a retry finds them

    @contextmanager
    def provide(self, recipe: Recipe, name: str, report: Report) -> Iterator[Path]:
        """Makes the recipe's GGUF unless it is there, and locks it during the block."""
        key = hashlib.sha256(f"{recipe.identity} {recipe.file_name}".encode()).hexdigest()[:32]
        path = self._whole / key / recipe.file_name
        with self._locked(key, report):
            if not is_whole(path):
                with writing(self._partial):
                    self._make(recipe, key, name, report)
            try:
                yield path
            except (StorageError, KeyboardInterrupt):
                self._spared.add(key)
                raise

    @contextmanager
    def provide_all(self, recipe: Recipe, name: str, report: Report) -> Iterator[dict[str, Any]]:
        """With its companions. Their paths are given as fields of a `ModelEntry`."""
        with ExitStack() as held:
            paths = {
                role: held.enter_context(self.provide(one, name, report))
                for role, one in {"path": recipe, **recipe.companions}.items()
            }
            beside = paths["path"].with_name(PROJECTOR_FILE_NAME)
            yield {"projector": beside if beside.exists() else None, **paths}

    def hold(self, path: Path, report: Report) -> AbstractContextManager[object]:
        """Keeps the file at `path` from being swept during the block, if it is one of ours."""
        is_ours = path.parent.parent == self._whole
        return self._locked(path.parent.name, report) if is_ours else nullcontext()

    def sweep(self, is_used: Callable[[str], bool]) -> None:
        """Deletes the weights that no name uses, and pulls that were given up long ago."""
        spared, self._spared = self._spared, set()
        unused = {key for key in _keys(self._whole) | _keys(self._locks) if not is_used(key)}
        for key in self._idle((unused | _keys(self._partial)) - spared):
            whole, work = self._whole / key, self._partial / key
            if not is_used(key):  # asked again, since only now can no pull be about to name it
                shutil.rmtree(whole, ignore_errors=True)
            with suppress(OSError):
                if work.exists() and not _is_resumable(work):
                    shutil.rmtree(work)
                if not (whole.exists() or work.exists()):
                    self._lock_path(key).unlink()  # whoever waits for it notices, and makes another

    def discard_partial(self, name: str) -> bool:
        """Deletes what unfinished pulls of `name` left. Returns whether there was any."""
        found = False
        for key in self._idle(_keys(self._partial)):
            with suppress(OSError):
                if (self._partial / key / "name").read_bytes() == name.lower().encode():
                    shutil.rmtree(self._partial / key)
                    found = True
        return found

    def _make(self, recipe: Recipe, key: str, name: str, report: Report) -> None:
        work = self._partial / key
        model, scratch = work / "model", work / "scratch"
        for folder in (model, scratch, self._whole):
            folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(work / "name") as file:
            file.write(name.lower().encode())
        try:
            recipe.make(model / recipe.file_name, scratch, report)
            read_header(model / recipe.file_name)
        except (ModelFileError, UnsupportedModelError) as error:
            shutil.rmtree(work)  # the same bytes would fail again
            message = str(error).replace(f"{model}{os.sep}", "").replace(f"{scratch}{os.sep}", "")
            error.args = (message.replace(str(scratch), name),)  # those paths are gone now
            raise
        shutil.rmtree(self._whole / key, ignore_errors=True)
        model.rename(self._whole / key)
        shutil.rmtree(work)

    def _locked(self, key: str, report: Report) -> AbstractContextManager[object]:
        with writing(self._locks):
            lock = self._lock(key)
            with suppress(TimeoutError):
                return lock.acquire(blocking=False)
            report(Notice("Another process is getting this model. Waiting for it."))
            return lock.acquire()

    def _lock(self, key: str) -> "BaseFileLock":
        from filelock import FileLock  # it brings asyncio, which finding a model can do without

        self._locks.mkdir(parents=True, exist_ok=True)
        return FileLock(self._lock_path(key))

    def _lock_path(self, key: str) -> Path:
        return self._locks / f"{key}.lock"

    def _idle(self, keys: Iterable[str]) -> Iterator[str]:
        """Yields each key that no other process has locked, and holds its lock meanwhile."""
        for key in sorted(keys):
            with suppress(OSError), self._lock(key).acquire(blocking=False):
                yield key


def is_whole(path: Path) -> bool:
    try:
        read_header(path)
    except ModelFileError:
        return False
    return True


def _keys(folder: Path) -> set[str]:
    """The keys in a folder. Other names are ignored: TENUTO_HOME may hold unrelated files."""
    return {path.stem for pattern in (_KEY, f"{_KEY}.lock") for path in folder.glob(pattern)}


def _is_resumable(work: Path) -> bool:
    """Whether a partial pull is recent, and its folder was not left half made by a kill."""
    name = work / "name"
    is_complete = name.exists() and (work / "model").exists()
    return is_complete and time.time() - name.stat().st_mtime < KEEP_PARTIAL_SECONDS
