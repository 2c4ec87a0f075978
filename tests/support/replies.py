"""Replies in a known state, however fast the model is."""


def paused_midway(model, prompt, **request):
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
