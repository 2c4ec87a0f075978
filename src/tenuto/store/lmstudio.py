"""The models in LM Studio's store, `publisher/repo/file.gguf`. That store is only ever read."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tenuto.core.errors import TenutoError
from tenuto.core.files import MALFORMED, expand, read_text
from tenuto.store.builds import builds, choose, label, projectors
from tenuto.store.entry import ModelEntry
from tenuto.store.references import ANY_GGUF


def entries() -> Iterator[ModelEntry]:
    """Each is named as the hub's build that it is a copy of: `publisher/repo:Q4_K_M`."""
    for root in _roots():
        with suppress(OSError):
            for folder in sorted(root.glob("*/*/")):
                files = [path.relative_to(folder).as_posix() for path in folder.rglob(ANY_GGUF)]
                projector = next((folder / name for name in projectors(files)), None)
                for file in builds(files):
                    tag = label(file) if choose(files, label(file)) == file else file
                    name = f"{folder.parent.name}/{folder.name}:{tag}"
                    yield ModelEntry(
                        name, folder / file, source=name, owner="lmstudio", projector=projector
                    )


def _roots() -> list[Path]:
    roots = []
    homes = [expand("~/.lmstudio"), expand("~/.cache/lm-studio")]
    with suppress(TenutoError):
        homes.insert(0, expand(read_text("~/.lmstudio-home-pointer").strip()))
    for home in homes:
        with suppress(OSError, *MALFORMED):
            roots.append(
                expand(json.loads((home / "settings.json").read_bytes())["downloadsFolder"])
            )
        roots.append(home / "models")
    return list(dict.fromkeys(roots))
