"""A stand-in for a loaded model, for tests of what the terminal does with its answers."""

from contextlib import AbstractContextManager
from types import SimpleNamespace

from tenuto.core.errors import ContextOverflowError, EngineError
from tenuto.core.events import Done, Failed, Notice, Result, Text, Timings
from tenuto.core.settings import Settings


class Parrot:
    """Repeats the last message word by word. `^C`, `FAIL` and `HUGE` make those things happen."""

    name, context, threads, kernels = "parrot", 100, 1, "stock"
    system = "You are a parrot."
    defaults = Settings(temperature=0.5)

    def __init__(self):
        self.requests = []

    def chat(self, messages, **options):
        if messages[-1].content == "HUGE":
            raise ContextOverflowError(200, self.context)
        self.requests.append(([message.content for message in messages], options))
        return ParrotReply(messages[-1].content.split(" "))


def as_current(model):
    """For a `ChatLoop`."""
    return SimpleNamespace(model=model, chat=model.chat, source=SimpleNamespace(host=None))


class ParrotReply(AbstractContextManager):
    def __init__(self, words):
        self._words, self._text, self._finish_reason = words, "", "stop"

    def __exit__(self, *_):
        return None

    def events(self):
        yield Notice("Parrots only repeat.")
        for word in self._words:
            if word == "^C":
                raise KeyboardInterrupt
            if word == "FAIL":
                yield Failed(EngineError("It fell off its perch."))
                return
            self._text += f"{word}!"
            yield Text(f"{word}!", (0,))
        yield Done(self.result())

    def cancel(self):
        self._finish_reason = "cancelled"

    def result(self):
        timings = Timings(10, 5, 50.0, 100.0, 2, 100.0, 20.0)
        return Result(self._text, (0, 0), self._finish_reason, True, 7, timings)
