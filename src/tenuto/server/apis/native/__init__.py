"""Tenuto's own API: steering any generation by its id, and the routes of `tenuto.connect`."""

from tenuto.server.apis.native import generations, loaded, text
from tenuto.server.apis.native.errors import native_error
from tenuto.server.apis.ollama.errors import OLLAMA_ERROR_SCHEMA
from tenuto.server.http_api import HttpApi

API = HttpApi(
    prefixes=("/api/generations", "/api/loaded"),
    routers=(generations.router, text.router, loaded.router),
    reply_formats=(text.NativeReply,),
    error_body=native_error,
    error_schema=OLLAMA_ERROR_SCHEMA,
)
