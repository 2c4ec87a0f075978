"""What other programs have already downloaded from the hub. Its cache is only ever read."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, snapshot_download, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name


def find(repo: str, commit: str, path: str, sha256: str | None, size_bytes: int) -> Path | None:
    """A file as it is at `commit`. Weights are also found by their hash, from any other commit."""
    with suppress(OSError, ValueError):
        folder = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))
        at_commit = try_to_load_from_cache(repo, path, revision=commit)
        for place in (at_commit, sha256 and str(folder / "blobs" / sha256)):
            found = Path(place) if isinstance(place, str) else None
            if found and found.is_file() and found.stat().st_size == size_bytes:
                return found
    return None


def files(repo: str, revision: str) -> dict[str, Path]:
    """All that is there of a revision, by its path in the repository. This needs no network."""
    with suppress(OSError, ValueError):
        root = Path(snapshot_download(repo, revision=revision, local_files_only=True))
        return {p.relative_to(root).as_posix(): p.resolve() for p in root.rglob("*") if p.is_file()}
    return {}
