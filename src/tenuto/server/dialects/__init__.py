"""The forms in which an answer is sent. Their names are stored with generations paused on disk."""

from tenuto.server.dialects import ollama, openai, own, responses
from tenuto.server.dialects.dialect import Dialect

DIALECTS: dict[str, type[Dialect]] = {
    "ollama.chat": ollama.Chat,
    "ollama.generate": ollama.Generate,
    "openai.chat": openai.Chat,
    "openai.completion": openai.Completion,
    "openai.response": responses.Responses,
    "tenuto": own.Events,
}
