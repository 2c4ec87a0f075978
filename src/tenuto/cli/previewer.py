"""`--preview SMALL`: SMALL becomes the draft model if it can, and otherwise runs separately."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from tenuto.cli.answer import Answer
from tenuto.cli.source import ChatModel, is_name, load_showing_progress
from tenuto.core.errors import ModelNotFoundError
from tenuto.core.events import Event, Result
from tenuto.core.messages import Messages
from tenuto.core.options import LoadOptions

if TYPE_CHECKING:
    from tenuto.api.model import LoadedModel
    from tenuto.api.reply import Reply


class Previewer:
    """Its `chat` is the model's, with previews if there is a `small` model."""

    def __init__(self, model: ChatModel, small: str | None, options: LoadOptions) -> None:
        self._model, self._name = model, small or ""
        self._options = LoadOptions(
            threads=options.threads, kernels=options.kernels, device=options.device
        )
        self._small: LoadedModel | None = None
        self._may_draft = False
        if small:
            from tenuto.api.remote.third_party import ThirdPartyModel

            usable = is_name(small) or not hasattr(model, "url")  # a server accepts only names
            self._may_draft = usable and not isinstance(model, ThirdPartyModel)
            if not self._may_draft:
                self._loaded()

    def close(self) -> None:
        if self._small:
            self._small.close()

    def chat(self, messages: Messages, *, system: str | None = None, **arguments: Any) -> Answer:
        start = partial(self._model.chat, messages, system=system)
        if not self._name or arguments.pop("preview", None) is False:
            return start(**arguments)
        if self._may_draft and (changes := self._as_draft(arguments)):
            with suppress(ModelNotFoundError):  # on a server that lacks it
                return start(**arguments | changes)
            self._may_draft = False
        system = self._model.system if system is None else system
        return _Previewed(partial(start, **arguments), self._loaded(), messages, system)

    def _as_draft(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The settings that make the small model the draft. Empty if the user chose another."""
        chosen = {name: arguments.get(name) for name in ("draft", "cascade")}
        settings = self._model.defaults.updated(chosen)
        if settings.cascade:
            return {"preview": True} if self._name in settings.cascade.small else {}
        if settings.draft in ("auto", self._name):
            return {"preview": True, "draft": self._name}
        return {}

    def _loaded(self) -> "LoadedModel":
        self._small = self._small or load_showing_progress(self._name, None, self._options)
        return self._small


class _Previewed:
    """Starts the reply in the background: Ollama does not answer at all until its first token."""

    def __init__(
        self,
        start: Callable[[], "Reply"],
        small: "LoadedModel",
        messages: Messages,
        system: str | None,
    ) -> None:
        from tenuto.api.preview import preview
        from tenuto.api.remote.threads import in_background

        self._reply = in_background(start)
        self._events = preview(self._reply.result, small, messages, system=system)

    def events(self) -> Iterator[Event]:
        return self._events

    def result(self) -> Result:
        if not self._reply.done():  # it was interrupted before there was a reply to cancel
            raise KeyboardInterrupt
        return self._reply.result().result()

    def cancel(self) -> None:
        self._events.close()
        self._reply.add_done_callback(
            lambda done: None if done.exception() else done.result().cancel()
        )
