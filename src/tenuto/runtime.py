"""The public API: loading a model, and restoring a saved generation."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from tenuto.display import Display
from tenuto.errors import ModelNotFoundError
from tenuto.events import Report
from tenuto.files import StrPath
from tenuto.host import Host
from tenuto.loaded import LoadedModel, showing
from tenuto.options import CacheType, Kernels, Limits, LimitsChanges, LoadOptions
from tenuto.reply import Reply
from tenuto.saving import shelf
from tenuto.saving.file import Saved, read_saved
from tenuto.store import Store
from tenuto.text.sandbox import SANDBOX
from tenuto.text.template import choose_template


def load(
    model: StrPath,
    *,
    template: StrPath | None = None,
    context: int | None = None,
    threads: int | None = None,
    memory_limit: int | str | None = None,
    kernels: Kernels = "auto",
    cache_type: CacheType = "f16",
    progress: bool | Report = True,
    **limits: Unpack[LimitsChanges],
) -> LoadedModel:
    """Loads a model by name, path or URL, and pulls it first if need be.

    `template` is a built-in's name, a file, or Jinja source. `progress` shows on standard error if
    that is a terminal; False is silent, and a function is given the `Progress` and `Notice` events.
    """
    options = LoadOptions(context, threads, memory_limit, kernels, cache_type)
    checked_limits = Limits(**limits)
    SANDBOX.warm_up()
    with showing(progress) as report, ExitStack() as on_failure:
        entry = Store().resolve(model, report)
        options = replace(options, context=context or entry.context)
        host = Host(entry, options, checked_limits, report)
        on_failure.callback(host.close)
        metadata, requested = host.header.metadata, template or entry.template
        chosen = choose_template(requested, metadata, host.vocabulary, report)
        on_failure.pop_all()
    return LoadedModel(host, chosen, progress)


def restore(
    path: StrPath,
    model: StrPath | LoadedModel | None = None,
    *,
    threads: int | None = None,
    memory_limit: int | str | None = None,
    progress: bool | Report = True,
) -> Reply:
    """Goes on with a generation that was saved or paused to disk, in this process or another.

    Its model is loaded as it was then, from `model` if it has moved. The reply has the whole text.
    """
    if isinstance(model, LoadedModel):
        return model.restore(path)
    saved = read_saved(path)
    loaded = load(
        model or _weights_of(saved),
        context=saved.origin.context,
        threads=threads,
        memory_limit=memory_limit,
        kernels=saved.origin.kernels,
        cache_type=saved.origin.cache_type,
        progress=progress,
    )
    return loaded._restore(saved)


def paused() -> list[Saved]:
    """The generations that were paused to disk and have not ended, oldest first."""
    with Display() as report:
        return shelf.paused(report)


def _weights_of(saved: Saved) -> Path:
    origin = saved.origin
    if Path(origin.path).is_file():
        return Path(origin.path)
    if entry := Store().find(origin.name):
        return entry.path
    raise ModelNotFoundError(
        f"{saved.path} needs {origin.name}, which is no longer at {origin.path}. "
        "Pull it, or say where it is: tenuto.restore(path, model)."
    )
