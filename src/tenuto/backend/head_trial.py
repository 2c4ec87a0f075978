"""A first run of a model's MTP head, in a child process."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from tenuto import __version__
from tenuto.backend import child, library
from tenuto.backend.llama import LlamaModel
from tenuto.backend.probe import made_up_tokens
from tenuto.backend.weights import Weights
from tenuto.core.errors import ModelFileError
from tenuto.core.events import Report
from tenuto.core.memo import remembered
from tenuto.core.model import Capacity, Span
from tenuto.core.options import CacheType
from tenuto.formats.header import Header, read_header
from tenuto.memory.placement import Placement


def try_head(
    header: Header, head: Header, instruction_set: str, cache_type: CacheType, report: Report
) -> None:
    """Raises if it cannot run beside that model. A good verdict is remembered."""
    request = {"instruction_set": instruction_set, "cache_type": cache_type}
    files = [path.stat() for path in (*header.paths, *head.paths)] + library.code_files()
    asked = request | {"model": str(header.paths[0])}
    trial = partial(child.run_trial, "tenuto.backend.head_trial", head, asked, report)
    remembered(["head", __version__, request], files, trial)


def _trial(path: str, model: str, instruction_set: str, cache_type: CacheType) -> Iterator[bool]:
    """The model stays in its file, which spares it a second load."""
    head, header = read_header(Path(path)), read_header(Path(model))
    placement = Placement(instruction_set, mapped=True)
    weights = Weights(header, replace(placement, with_head=head.paths == header.paths))
    running = LlamaModel(weights, Capacity(256, 256), 2, cache_type, head)
    assert running.head
    reader, tokens = running.head.open(), made_up_tokens(4, weights.vocabulary.size)
    running.forward([Span(0, 0, tokens[:2], 1, head=reader)])
    for length in (3, 4):
        if (row := reader.guess(tokens[:length], 3, b"")) is None or np.isnan(row).any():
            raise ModelFileError(f"The head in {path} computes NaN. Get the file again.")
    yield True


if __name__ == "__main__":
    child.serve(_trial)
