"""Ollama's API, under /api."""

from tenuto.server.apis.ollama import embeddings, management, models, text
from tenuto.server.service import HttpApi

API = HttpApi(
    prefixes=("",),  # also every path that belongs to no API
    routers=(text.router, embeddings.router, models.router, management.router),
    fields={"max_tokens": ("num_predict",), "messages": ("messages", "prompt")},
)
