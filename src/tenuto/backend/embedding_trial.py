"""An embedding model's first run, in a process of its own, since a bad file may end it."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np

from tenuto import __version__, _native
from tenuto.backend.child import run_trial
from tenuto.backend.embedding import EmbeddingModel, Shape, Tokenizer
from tenuto.backend.weights import Placement, Weights
from tenuto.errors import ModelFileError, TenutoError, UnsupportedModelError
from tenuto.events import Report
from tenuto.header import Header, read_header
from tenuto.memo import remembered

_MODULE = "tenuto.backend.embedding_trial"


def try_in_child(header: Header, context: int, report: Report) -> None:
    """Raises if the model cannot be run. That it can is remembered."""
    request = json.dumps({"path": str(header.paths[0]), "context": context})
    files = [path.stat() for path in (*header.paths, Path(_native.__file__))]
    trial = partial(run_trial, _MODULE, header, request, report)
    remembered([_MODULE, __version__, context], files, trial)


def _try_model(path: str, context: int) -> None:
    weights = Weights(read_header(Path(path)), Placement())
    tokenizer, shape = Tokenizer(weights), Shape.of(weights.header, context)
    text = [*tokenizer.opening, *tokenizer.encode("A tést, 試.", 4), *tokenizer.closing]
    text = text[: shape.step_tokens // 2]
    if not np.isfinite(EmbeddingModel(weights, shape, threads=1).step([text, text])).all():
        raise ModelFileError(f"{path} is damaged: it computes NaN. Get the file again.")


def main(path: str, context: int) -> None:
    try:
        _try_model(path, context)
        print(json.dumps({"verdict": True}))
    except TenutoError as error:
        unsupported = isinstance(error, UnsupportedModelError)
        print(json.dumps({"error": str(error), "unsupported": unsupported}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
