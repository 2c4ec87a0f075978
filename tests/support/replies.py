"""Replies at a known point."""

import tenuto
from tenuto.engine.job import Pause


def paused_midway(model, prompt="Hi", *, tokens=1, **settings):
    """A chat that has written at least so many tokens. The steps are taken here, so no more than
    its last round's."""

    def start():
        reply = model.chat(prompt, **settings)
        while len(reply.control._job.sequence.segments) < tokens:
            assert engine.step()
        engine.pause(reply.control._job, Pause.USER)
        return reply

    engine = model._host.engine
    return engine.call(start).result()


def paused_completion(model, prompt, **request):
    """It has begun and, since its reader holds it back, cannot have ended."""

    def start():  # between two steps, so that the reader is there before the first
        reply = model.complete(prompt, **request)
        reply._generation.reader_reached(1)
        return reply

    reply = model._host.engine.call(start).result()
    next(iter(reply))
    reply.pause()
    assert reply.state == "paused"
    return reply


def together(model, prompts, **settings):
    """Completions that all arrive between the same two steps."""
    engine = model._host.engine
    return engine.call(lambda: [model.complete(one, **settings) for one in prompts]).result()


def notices(reply):
    return " ".join(event.text for event in reply.events() if isinstance(event, tenuto.Notice))
