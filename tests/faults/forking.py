"""Programs that fork after a load. Each runs in a process of its own: see test_forks.py."""

import faulthandler
import os
import sys
import threading
from contextlib import contextmanager

import pytest

import tenuto
from support.replies import paused_midway
from tenuto.backend import kernels, library
from tenuto.backend.graph import Graph
from tenuto.backend.vocabulary import LlamaVocabulary
from tenuto.core import compute_lock

REQUEST = {"max_tokens": 12, "ignore_eos": True, "seed": 7}
OPTIONS = {"threads": 2, "progress": False}
HANG_SECONDS = 60


def in_child(work):
    """The child leaves as a program does, through Python's own exit."""
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        work()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0


@contextmanager
def held_by_another_thread(hold):
    inside, done = threading.Event(), threading.Event()

    def run():
        with hold:
            inside.set()
            done.wait()

    threading.Thread(target=run, daemon=True).start()
    inside.wait()
    try:
        yield
    finally:
        done.set()


def answer(model):
    return model.chat("Hi", **REQUEST).result().tokens


def own_model_while_the_parent_computes(chat, embedding):
    def work():
        assert answer(tenuto.load(chat, **OPTIONS)) == expected
        assert (tenuto.load_embedder(embedding, **OPTIONS).embed("a").vectors == vectors).all()

    model = tenuto.load(chat, **OPTIONS)
    expected = answer(model)
    vectors = tenuto.load_embedder(embedding, **OPTIONS).embed("a").vectors
    with Graph(2**20) as graph:  # leaves OpenMP workers with this thread, as other libraries do
        row = graph.tensor(0, (8,), bytes(32))
        graph.compute(graph.op("add", row, row), threads=2)
    with held_by_another_thread(compute_lock.held(library.release_threads)):
        in_child(work)
    with held_by_another_thread(getattr(LlamaVocabulary.markers, "lock", threading.Lock())):
        in_child(work)
    running = [model.chat(f"Hi {n}", max_tokens=400, ignore_eos=True) for n in range(8)]
    in_child(work)
    assert {len(reply.result().tokens) for reply in running} == {400}


def own_model_though_a_lock_was_taken(chat, _):
    expected = answer(tenuto.load(chat, **OPTIONS))
    start, end = (library.function(f"ggml_critical_section_{at}", None) for at in ("start", "end"))

    def work():
        assert answer(tenuto.load(chat, **OPTIONS)) == expected

    for take, give in ((start, end), (kernels._attaching.acquire, kernels._attaching.release)):
        take()
        threading.Timer(0.2, give).start()
        in_child(work)


def own_pause_to_disk(chat, _):
    def work():
        reply = paused_midway(tenuto.load(chat, **OPTIONS), **REQUEST)
        assert reply.pause("memory").exists()
        reply.resume()
        assert reply.result().tokens == expected

    expected = answer(tenuto.load(chat, **OPTIONS))
    work()
    in_child(work)


def the_parents_are_refused_and_unharmed(chat, embedding):
    def work():
        for use in (
            lambda: model.chat("Hi"),
            lambda: model.complete([1, 9]),
            lambda: model.tokenize("Hi"),
            lambda: model.restore(saved),
            model.stats,
            lambda: embedder.embed("a"),
            lambda: list(paused),
            lambda: list(paused.phrases(pause=True)),
            lambda: paused.save(saved),
            paused.result,
            paused.pause,
            paused.resume,
            swapped_out.resume,
        ):
            with pytest.raises(tenuto.EngineError, match="this one is a fork"):
                use()
        assert finished.result().tokens == expected
        for end in (paused.cancel, swapped_out.cancel, embedder.close, model.close):
            end()

    model, embedder = tenuto.load(chat, **OPTIONS), tenuto.load_embedder(embedding, **OPTIONS)
    expected = (finished := model.chat("Hi", **REQUEST)).result().tokens
    paused, swapped_out = (paused_midway(model, **REQUEST) for _ in range(2))
    saved = swapped_out.pause("memory")
    with held_by_another_thread(model._host.engine._commands.lock):
        in_child(work)
        in_child(lambda: None)
    assert saved.exists() and embedder.embed("a").tokens
    for reply in (paused, swapped_out):
        reply.resume()
        assert reply.result().tokens == expected == answer(model)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
