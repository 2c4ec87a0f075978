"""The public API: loading a model, and restoring a saved generation."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Unpack

from tenuto.api.display import Display
from tenuto.api.model import LoadedModel
from tenuto.api.reply import Reply, showing
from tenuto.core.errors import ModelNotFoundError, TenutoError
from tenuto.core.events import Report
from tenuto.core.files import StrPath
from tenuto.core.options import Kernels, Limits, LimitsChanges, LoadChanges, LoadOptions
from tenuto.core.settings import Settings
from tenuto.core.team import DRAFT_MODES, Cascade, Reference, Specialist, Team, unsaved
from tenuto.engine.saving import paused_store
from tenuto.engine.saving.file import Saved, read_saved
from tenuto.hosting.embedder import Embedder
from tenuto.hosting.loading import load_host
from tenuto.hosting.partners import Partners, anchored, partners_of
from tenuto.hosting.reranker import Reranker
from tenuto.store import ModelEntry, Store, local, teams
from tenuto.store.entry import StoredModel
from tenuto.text.choice import choose_template
from tenuto.text.sandbox import SANDBOX


class _Keywords(LoadChanges, LimitsChanges, total=False):
    draft: Reference | None
    cascade: Cascade | Mapping[str, Any] | Literal[False] | None
    specialists: Iterable[Specialist | Mapping[str, Any]] | None


def load(
    model: StrPath | Team,
    *,
    template: StrPath | None = None,
    adapter: StrPath | None = None,
    projector: StrPath | None = None,
    progress: bool | Report = True,
    **keywords: Unpack[_Keywords],
) -> LoadedModel:
    """Loads a model or a team by name, path or URL, and pulls it first if need be.

    `adapter` is a LoRA adapter's GGUF, folder or repository, and `projector` an mmproj file.
    `template` is a built-in's name, a file, or source. `progress` shows on standard error if
    that is a terminal; False is silent, and a function is given the `Progress` and `Notice` events.
    `draft`, `cascade` and `specialists` become its default settings, and their models are loaded.
    The other keywords are the fields of `LoadOptions` and of `Limits`.
    """
    given: dict[str, Any] = dict(keywords)
    limits = Limits(**{f.name: given.pop(f.name) for f in fields(Limits) if f.name in given})
    team = {name: value for name in teams.SETTINGS if (value := given.pop(name, None)) is not None}
    Settings().updated(team)  # a mistake should not wait for a download
    options, store = LoadOptions(**given), Store()
    SANDBOX.warm_up()
    with showing(progress) as report, ExitStack() as on_failure:
        entry = (
            store.resolve_team(model, report)
            if isinstance(model, Team)
            else store.resolve(model, report)
        )
        if projector is not None:
            entry = replace(entry, projector=local.projector_at(projector))
        if adapter is not None:
            entry = store.adapted(entry, adapter, report)
        entry = replace(entry, parameters={**entry.parameters, **team})
        defaults = anchored(Settings().updated(entry.parameters))
        partners = partners_of(
            defaults, lambda reference: StoredModel.of(store.partner(entry, reference, report))
        )
        options = replace(options, context=options.context or entry.context)
        host = load_host(entry, options, limits, partners, report)
        on_failure.callback(host.close)
        metadata = host.header.metadata
        chosen = choose_template(entry, metadata, host.vocabulary, report, template or None)
        loaded = LoadedModel(
            host, chosen, progress, partial(_find, entry, partners, progress), opens_files=True
        )
        loaded._check_defaults()
        on_failure.pop_all()
    return loaded


def load_embedder(
    model: StrPath,
    *,
    threads: int | None = None,
    kernels: Kernels = "auto",
    progress: bool | Report = True,
) -> Embedder:
    """Loads an embedding model by name, path or URL, and pulls it first if need be."""
    with showing(progress) as report:
        return Embedder(Store().resolve(model, report), threads, report, kernels)


def load_reranker(
    model: StrPath,
    *,
    threads: int | None = None,
    kernels: Kernels = "auto",
    progress: bool | Report = True,
) -> Reranker:
    """Loads a cross-encoder by name, path or URL, and pulls it first if need be."""
    with showing(progress) as report:
        return Reranker(Store().resolve(model, report), threads, report, kernels)


def restore(
    path: StrPath,
    model: StrPath | Team | LoadedModel | None = None,
    *,
    progress: bool | Report = True,
    **options: Unpack[LoadChanges],
) -> Reply:
    """Goes on with a generation that was saved or paused to disk, in this process or another.

    Its model is loaded as it was then, from `model` if it has moved. The reply has the whole text.
    Where the model goes (`device`, `rpc` and so on) is decided anew.
    """
    if isinstance(model, LoadedModel):
        return model.restore(path)
    saved = read_saved(path)
    origin = saved.origin
    kernels: Kernels = "stock" if origin.kernels == "stock" else "auto"
    then = LoadChanges(context=origin.context, kernels=kernels, cache_type=origin.cache_type)
    keywords: dict[str, Any] = {**({} if model else _team_of(saved)), **then, **options}
    if not model:
        files = {"adapter": origin.adapter_path, "projector": origin.projector_path}
        keywords |= {name: Path(file) for name, file in files.items() if os.path.isfile(file)}  # noqa: PTH113
    loaded = load(model or _weights_of(saved), progress=progress, **keywords)
    return loaded._restore(saved)


def paused() -> list[Saved]:
    """The generations that were paused to disk and have not ended, oldest first."""
    with Display() as report:
        return paused_store.list_paused(report)


def _find(
    main: ModelEntry, loaded: Partners, progress: bool | Report, reference: str
) -> StoredModel:
    """What was loaded under a name stays that, whatever has been pulled since."""
    if stored := loaded.named.get(reference):
        return stored
    with showing(progress) as report:
        return StoredModel.of(Store().partner(main, reference, report))


def _team_of(saved: Saved) -> dict[str, Any]:
    """A drafter that is gone is not worth a download."""
    settings = saved.sequence.settings
    if settings.cascade and settings.cascade.route:
        unsaved(None)
    if settings.draft not in DRAFT_MODES and not _is_here(settings.draft):
        settings = saved.sequence.settings = replace(settings, draft="auto")
    return {name: getattr(settings, name) for name in teams.SETTINGS}


def _is_here(reference: str) -> bool:
    with suppress(TenutoError):
        return Store().find(reference) is not None
    return False


def _weights_of(saved: Saved) -> StrPath:
    origin = saved.origin
    if os.path.isfile(origin.path):  # noqa: PTH113 - Path's raises on a name that is too long
        return Path(origin.path)
    if Store().find(origin.name):
        return origin.name
    raise ModelNotFoundError(
        f"{saved.path} needs {origin.name}, which is no longer at {origin.path}. "
        "Pull it, or say where it is: tenuto.restore(path, model)."
    )
