"""Which other models a generation's settings ask for. Usually there are none."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from tenuto.core import team
from tenuto.core.files import expand
from tenuto.core.settings import Settings
from tenuto.store.entry import StoredModel

Find: TypeAlias = Callable[[str], StoredModel]


@dataclass(frozen=True)
class Partners:
    """Drafters change no text, so they are left out if memory is short. Writers are not."""

    writers: tuple[StoredModel, ...] = ()
    drafters: tuple[StoredModel, ...] = ()
    embedder: StoredModel | None = None
    auto: bool = False  # a smaller model of the family is wanted too, if there is one
    named: Mapping[str, StoredModel] = field(default_factory=dict)  # all of them, by reference

    def __or__(self, other: "Partners") -> "Partners":
        writers = distinct((*self.writers, *other.writers))
        drafters = distinct((*self.drafters, *other.drafters), but=writers)
        return Partners(writers, drafters, self.embedder or other.embedder, self.auto or other.auto)

    def current(self) -> "Partners":
        """Those that could be loaded again."""
        writers, drafters = (
            tuple(model for model in models if model.is_current)
            for models in (self.writers, self.drafters)
        )
        embedder = self.embedder if self.embedder and self.embedder.is_current else None
        return Partners(writers, drafters, embedder, self.auto)


def partners_of(settings: Settings, find: Find) -> Partners:
    named = {reference: find(reference) for reference in settings.partners}
    small = settings.cascade.small if settings.cascade else ()
    writing = (*small, *(specialist.model for specialist in settings.specialists))
    writers = distinct(named[reference] for reference in writing)
    drafters = distinct(named.values(), but=writers)
    embedder = None
    if settings.specialists:
        embedder = named[team.EMBEDDER] = find(team.EMBEDDER)
    auto = settings.draft == "auto" and not settings.cascade
    return Partners(writers, drafters, embedder, auto, named)


def anchored(settings: Settings) -> Settings:
    """With its models' files as absolute paths, for a generation that is restored elsewhere."""

    def anchor(reference: str) -> str:
        is_file = reference.lower().endswith(".gguf") and "://" not in reference
        return str(expand(reference).absolute()) if is_file else reference

    if all(anchor(reference) == reference for reference in settings.partners):
        return settings
    cascade = settings.cascade
    return replace(
        settings,
        draft=anchor(settings.draft),
        cascade=cascade and replace(cascade, small=tuple(map(anchor, cascade.small))),
        specialists=tuple(replace(one, model=anchor(one.model)) for one in settings.specialists),
    )


def distinct(
    models: Iterable[StoredModel], but: Iterable[StoredModel] = ()
) -> tuple[StoredModel, ...]:
    """One for each file."""
    taken = {model.key for model in but}
    return tuple({model.key: model for model in models if model.key not in taken}.values())
