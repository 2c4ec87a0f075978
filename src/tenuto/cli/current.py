"""The model that `tenuto run` has open, which a chat may change."""

from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from typing import Any

from tenuto.cli.options import TeamOptions
from tenuto.cli.previewer import Previewer
from tenuto.cli.source import Source


class CurrentModel(AbstractContextManager["CurrentModel"]):
    def __init__(self, source: Source) -> None:
        self._open(source)

    def __exit__(self, *failure: Any) -> None:
        self._resources.__exit__(*failure)

    def change_to(self, name: str) -> None:
        """The options that were for one model are dropped. That goes first, to leave its memory
        to the next, and comes back if the next fails."""
        former = self.source
        own: dict[str, Any] = dict.fromkeys(("template", "adapter", "projector", "preview"))
        self._resources.close()
        try:
            self._open(replace(former, model=name, team=TeamOptions(), **own))
        except BaseException:
            self._open(former)
            raise

    def _open(self, source: Source) -> None:
        with ExitStack() as resources:
            model = resources.enter_context(source.open())
            previewer = Previewer(model, source.preview, source.options)
            self.chat = resources.enter_context(closing(previewer)).chat
            self.source, self.model, self._resources = source, model, resources.pop_all()
