"""The page at /ui: the files beside this one, which use the API and the routes in `helpers`."""

from pathlib import Path

from fastapi import APIRouter
from starlette.responses import RedirectResponse, Response

from tenuto.core.team import THRESHOLD
from tenuto.server.errors import HttpError

_FOLDER = Path(__file__).parent
_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {f"/ui/{path.name}": path for path in _FOLDER.iterdir() if path.suffix in _TYPES}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "connect")),
    "img-src 'self' data:",  # the pictures that the user attaches
    *(f"{use} 'none'" for use in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # the browser then refuses to parse any string as markup
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}

PATHS = frozenset(("/ui", "/ui/", *_FILES))  # none holds anything that a key should guard

router = APIRouter(prefix="/ui", include_in_schema=False)


@router.get("")
def index() -> Response:
    html = (_FOLDER / "index.html").read_text("utf-8").replace("$THRESHOLD", str(THRESHOLD))
    return Response(html, headers=_HEADERS, media_type="text/html")


@router.get("/")
def with_slash() -> Response:
    """Starlette's own redirect would lose the path of a proxy."""
    return RedirectResponse("../ui")


@router.get("/{name}")
def file(name: str) -> Response:
    if not (path := _FILES.get(f"/ui/{name}")):
        raise HttpError(404, "The page has no such file. Open /ui.")
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES[path.suffix])
