"""Models that a server runs. Its modules are imported on demand, since httpx is slow to import."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from tenuto.core.errors import EngineError
from tenuto.core.events import Report
from tenuto.core.team import Cascade, Team

if TYPE_CHECKING:
    from tenuto.api.remote.model import RemoteModel


class ServerError(EngineError):
    """A server cannot be reached, was lost, or cannot do what was asked."""


def connect(
    url: str | None = None,
    model: str | Team | None = None,
    *,
    api_key: str | None = None,
    progress: bool | Report = True,
    context: int | None = None,
    keep_alive: float | str | None = None,
    draft: str | None = None,
    cascade: Cascade | Mapping[str, Any] | Literal[False] | None = None,
) -> "RemoteModel":
    """Like `load`, but a Tenuto server loads the model, and pulls it first if need be.

    The defaults are TENUTO_HOST, and the model that the server has loaded, or else its only one.
    Only the server at TENUTO_HOST gets TENUTO_API_KEY: give another its own as `api_key`.
    `keep_alive` is how long the server keeps the model after each use.
    A team that has specialists must be stored on the server, and asked for by its name.
    """
    from tenuto.api.remote.connection import Connection
    from tenuto.api.remote.model import RemoteModel, obvious_model

    team: dict[str, Any] = {} if draft is None else {"draft": draft}
    if cascade is not None:
        team["cascade"] = cascade
    if isinstance(model, Team):
        team, model = model.settings | team, model.model
    connection = Connection.to_tenuto(url, api_key)
    name = obvious_model(connection) if model is None else model
    return RemoteModel(connection, name, progress, context, keep_alive, team)
