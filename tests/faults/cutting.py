"""Programs that cut a file short while it is read. SIGBUS would end them: see test_cut_files.py."""

import mmap
import os
import shutil
import sys
from pathlib import Path

import llama_cpp
import pytest

import tenuto
from tenuto.formats import header

REQUEST = {"max_tokens": 4, "ignore_eos": True, "seed": 7}
OPTIONS = {"threads": 2, "progress": False}
PAGED = {"memory_limit": "7.9MB", "context": 256}


def cut_before(owner, name, path):
    """The next call of that function finds the file cut, after every check has passed."""
    original = getattr(owner, name)

    def cutting(*arguments):
        setattr(owner, name, original)
        os.truncate(path, 0)
        return original(*arguments)

    setattr(owner, name, cutting)


def a_chat_model(path, **options):
    other = tenuto.load(shutil.copy(path, f"{path}.other.gguf"), kernels="stock", **OPTIONS)
    expected = other.chat("Hi", **REQUEST).result().tokens
    with tenuto.load(path, **OPTIONS, **options) as model:
        cut_before(llama_cpp, "llama_decode", path)
        for _ in range(2):
            with pytest.raises(tenuto.EngineError, match="overwritten while it was in use"):
                model.chat("Hi", **REQUEST).result()
    assert other.chat("Hi", **REQUEST).result().tokens == expected


def stock_kernels(path):
    a_chat_model(path, kernels="stock")


def a_paged_model(path):
    a_chat_model(path, **PAGED)


def an_embedder(path):
    packed = tenuto.load_embedder(path, **OPTIONS)
    expected = packed.embed("Hi").vectors
    with tenuto.load_embedder(path, kernels="stock", **OPTIONS) as model:
        cut_before(llama_cpp, "llama_decode", path)
        with pytest.raises(tenuto.EngineError, match="overwritten while it was in use"):
            model.embed("Hi")
    assert (packed.embed("Hi").vectors == expected).all()


def a_load(path):
    """Once libllama has mapped the file, and before it has packed the shared weights."""

    def progress(event):
        if getattr(event, "task", "") == "Loading the model":
            os.truncate(path, 0)

    with pytest.raises(tenuto.EngineError, match="overwritten while it was in use"):
        tenuto.load(path, threads=2, progress=progress, memory_limit="7.9MB", context=256)


def a_header(path):
    cut_before(header._Parser, "header", path)
    with pytest.raises(tenuto.ModelFileError, match="cut short"):
        header.read_header(Path(path))


def somebody_elses_mapping(path):
    with tenuto.load(path, kernels="stock", **OPTIONS), Path(f"{path}.data").open("w+b") as file:
        file.truncate(4096)
        data = mmap.mmap(file.fileno(), 0)
        file.truncate(0)
        print(data[0])


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
