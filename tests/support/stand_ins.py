"""Stores small models under the names that the manual and the examples use."""

import shutil

from tenuto.core.events import ignore
from tenuto.core.team import EMBEDDER
from tenuto.store import Store
from tenuto.store.definition import Definition
from tenuto.voice.synthesizer import resolve_voice

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
VOICE = "en_US-ljspeech-medium"


def stand_in(name, path, **parameters):
    """A created model is never pulled, so its name leads to `path` whatever is asked."""
    Store().create(name, path, Definition(parameters=parameters))


def lend_downloads(kept_home, home, monkeypatch):
    """The embedding model, the reranker and the voice. After that, nothing can be downloaded."""
    for name in (EMBEDDER, RERANKER):
        stand_in(name, Store(kept_home).resolve(name).path)
    with monkeypatch.context() as patch:
        patch.setenv("TENUTO_HOME", str(kept_home))
        voice = resolve_voice(VOICE, ignore).parent
    shutil.copytree(voice, home / voice.relative_to(kept_home))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
