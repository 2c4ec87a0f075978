"""Ollama's API, under /api."""

from tenuto.server.apis.ollama import embeddings, management, models, status, text
from tenuto.server.apis.ollama.errors import OLLAMA_ERROR_SCHEMA, ollama_error
from tenuto.server.http_api import HttpApi

API = HttpApi(
    prefixes=("",),  # also every path that belongs to no API
    routers=(text.router, embeddings.router, models.router, management.router, status.router),
    reply_formats=(text.OllamaChatReply, text.OllamaGenerateReply),
    error_body=ollama_error,
    error_schema=OLLAMA_ERROR_SCHEMA,
    fields={"max_tokens": ("num_predict",), "messages": ("messages", "prompt")},
)
