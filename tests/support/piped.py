"""A real `Reply`, whose events a test supplies."""

from contextlib import nullcontext
from types import SimpleNamespace

from tenuto.api.reply import Reply
from tenuto.core.events import Done, Result, Timings, ignore
from tenuto.engine.generation import Generation


def result_of(text, finish_reason="stop"):
    return Result(text, (), finish_reason, True, 7, Timings(0, 5, 50.0, 100.0, 2, 100.0, 20.0))


def piped_reply(*events, state="running", show=ignore):
    """The reply, which starts with `events`, and a function that adds one."""
    generation = Generation()
    for event in events:
        generation.emit(event)
    steering = SimpleNamespace(
        id=None,
        generation=generation,
        state=state,
        lift=ignore,
        cancel=lambda: generation.emit(Done(result_of("", "cancelled"))),
        abandon=lambda: None,
    )
    return Reply(steering, lambda: nullcontext(show)), generation.emit
