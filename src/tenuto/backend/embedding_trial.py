"""An embedding model's first run, in a process of its own, since a bad file may end it."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from tenuto import __version__
from tenuto.backend import child, library
from tenuto.backend.embedding import EmbeddingModel, StepSize
from tenuto.backend.embedding_tokens import Tokenizer
from tenuto.backend.weights import Placement, Weights
from tenuto.core.errors import ModelFileError
from tenuto.core.events import Report
from tenuto.core.memo import remembered
from tenuto.formats.header import Header, read_header

_MODULE = "tenuto.backend.embedding_trial"


def try_in_child(header: Header, context: int, report: Report) -> None:
    """Raises if the model cannot be run. That it can is remembered."""
    files = [path.stat() for path in header.paths] + library.code_files()
    trial = partial(child.run_trial, _MODULE, header, {"context": context}, report)
    remembered([_MODULE, __version__, context], files, trial)


def _trial(path: str, context: int) -> Iterator[bool]:
    weights = Weights(read_header(Path(path)), Placement())
    tokenizer, shape = Tokenizer(weights), StepSize.of(weights.header, context)
    text = [*tokenizer.opening, *tokenizer.encode("A tést, 試.")[:4], *tokenizer.closing]
    text = text[: shape.step_tokens // 2]
    if not np.isfinite(EmbeddingModel(weights, shape, threads=1).step([text, text])).all():
        raise ModelFileError(f"{path} is damaged: it computes NaN. Get the file again.")
    yield True


if __name__ == "__main__":
    child.serve(_trial)
