"""What a command reads besides its arguments: piped input, images, and the schema of `--format`."""

import io
import os
import sys
import threading
from typing import Any

from tenuto.core import checks
from tenuto.core.errors import SettingsError
from tenuto.core.files import encoding_of, expand, read_text
from tenuto.core.images import Image
from tenuto.core.pasted import parse_json, unfenced
from tenuto.core.settings import json_schema

PATIENCE_SECONDS = 2.0


def from_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def read_question(words: list[str] | None) -> str:
    """The piped input and the prompt."""
    parts = ["" if from_terminal() else _piped_text(), " ".join(words or ())]
    if question := "\n\n".join(part for part in parts if part.strip()):
        return question
    raise SettingsError(
        "There is no prompt. Give one after the model's name, or pipe it in.\n"
        "A chat needs `tenuto run` on a terminal, and no --json."
    )


def read_image(path: str) -> Image:
    """A mistake in it should not wait for the model to load."""
    image = Image.of(expand(path), opens_files=True)
    try:
        image.size()
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from None
    return image


def read_format(text: str | None) -> str | dict[str, Any] | None:
    if text is None:
        return None
    if text.lower() == "json":
        return "json"
    inline = text.lstrip().startswith("{")
    if not (inline or os.path.lexists(expand(text))):
        raise checks.invalid("--format", text, "json, a JSON schema, or a file that holds one")
    source = text if inline else unfenced(read_text(text))
    try:
        schema = parse_json(source)
    except SettingsError as error:
        raise SettingsError(f"The schema of --format, {error} Correct it.") from None
    return json_schema("The schema of --format", schema)


def _piped_text() -> str:
    """Decodes the piped input. A few bad bytes, as `head -c` leaves, only cause a warning."""
    data = _piped_bytes()
    text = io.TextIOWrapper(io.BytesIO(data), encoding_of(data), "replace").read()
    if "\0" in text:
        raise SettingsError("The piped input is not text in UTF-8 or UTF-16. Convert it to UTF-8.")
    if "\ufffd" in text:
        print("Some of the piped input is unreadable. Convert it to UTF-8.", file=sys.stderr)
    return text.rstrip("\n")


def _piped_bytes() -> bytes:
    """Reads the pipe. If it stays silent, says so, since that would look like a hang."""
    if sys.stdin is None:
        return b""
    hint = f"Waiting for piped input. If there is none, add <{os.devnull}."
    timer = threading.Timer(PATIENCE_SECONDS, print, [hint], {"file": sys.stderr})
    timer.start()
    try:
        first = sys.stdin.buffer.read(1)
    finally:
        timer.cancel()
    return first + sys.stdin.buffer.read()
