"""Piper's voices: an ONNX file, and beside it a JSON file of the same name plus `.json`."""

import re
from pathlib import Path

from tenuto.core.errors import ModelNotFoundError
from tenuto.core.events import Report
from tenuto.core.files import expand, home, writing

REPOSITORY = "rhasspy/piper-voices"
_NAME = re.compile(r"(([a-z]{2,3})_[A-Z]{2})-(\w+)-(x_low|low|medium|high)")


def resolve_voice(name: str, report: Report) -> Path:
    """The ONNX file of a voice, given as a path or by its name. It is downloaded if need be."""
    if expand(name).is_file():
        return expand(name)
    if not (match := _NAME.fullmatch(name)):
        raise ModelNotFoundError(
            f"{name} is neither a file nor a voice's name, such as en_US-ljspeech-medium. "
            f"The voices are listed at huggingface.co/{REPOSITORY}."
        )
    locale, language, speaker, quality = match.groups()
    folder, files = home() / "voices" / name, [f"{name}.onnx.json", f"{name}.onnx"]
    if not all((folder / file).exists() for file in files):
        from filelock import FileLock

        from tenuto.store.hub import download_files

        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                remote = f"{language}/{locale}/{speaker}/{quality}"
                download_files(name, REPOSITORY, remote, files, folder, report)
    return folder / files[-1]
