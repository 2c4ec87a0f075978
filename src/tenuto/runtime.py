"""The public API: loading a model, and restoring a saved generation."""

from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Unpack

from tenuto.display import Display
from tenuto.errors import ModelNotFoundError
from tenuto.events import Report
from tenuto.files import StrPath
from tenuto.host import Host
from tenuto.loaded import LoadedModel
from tenuto.options import Limits, LimitsChanges, LoadChanges, LoadOptions
from tenuto.reply import Reply, showing
from tenuto.saving import shelf
from tenuto.saving.file import Saved, read_saved
from tenuto.store import Store
from tenuto.text.sandbox import SANDBOX
from tenuto.text.template import choose_template


class _Keywords(LoadChanges, LimitsChanges, total=False):
    pass


def load(
    model: StrPath,
    *,
    template: StrPath | None = None,
    progress: bool | Report = True,
    **keywords: Unpack[_Keywords],
) -> LoadedModel:
    """Loads a model by name, path or URL, and pulls it first if need be.

    `template` is a built-in's name, a file, or Jinja source. `progress` shows on standard error if
    that is a terminal; False is silent, and a function is given the `Progress` and `Notice` events.
    The other keywords are the fields of `LoadOptions` and of `Limits`.
    """
    given: dict[str, Any] = dict(keywords)
    limits = Limits(**{f.name: given.pop(f.name) for f in fields(Limits) if f.name in given})
    options = LoadOptions(**given)
    SANDBOX.warm_up()
    with showing(progress) as report, ExitStack() as on_failure:
        entry = Store().resolve(model, report)
        options = replace(options, context=options.context or entry.context)
        host = Host(entry, options, limits, report)
        on_failure.callback(host.close)
        metadata, requested = host.header.metadata, template or entry.template
        chosen = choose_template(requested, metadata, host.vocabulary, report)
        on_failure.pop_all()
    return LoadedModel(host, chosen, progress)


def restore(
    path: StrPath,
    model: StrPath | LoadedModel | None = None,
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
    then = LoadChanges(context=origin.context, kernels=origin.kernels, cache_type=origin.cache_type)
    loaded = load(model or _weights_of(saved), progress=progress, **(then | options))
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
