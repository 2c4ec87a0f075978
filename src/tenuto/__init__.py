"""A fast local LLM engine for people without a big GPU.

with tenuto.load("smollm2:360m") as model:
    for text in model.chat("Why is the sky blue?"):
        print(text, end="")
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tenuto.api.load import load, load_embedder, load_reranker, paused, restore
    from tenuto.api.model import LoadedModel
    from tenuto.api.preview import preview
    from tenuto.api.remote import ServerError, connect
    from tenuto.api.reply import Reply
    from tenuto.core.errors import (
        ContextOverflowError,
        DownloadError,
        EngineError,
        LimitError,
        MemoryLimitError,
        ModelFileError,
        ModelNotFoundError,
        SettingsError,
        StorageError,
        TemplateError,
        TenutoError,
        UnsupportedModelError,
    )
    from tenuto.core.events import (
        Done,
        Event,
        Failed,
        Logprob,
        Notice,
        Preview,
        Progress,
        PromptProgress,
        Result,
        Stats,
        Text,
        Timings,
        ToolCall,
    )
    from tenuto.core.messages import Message
    from tenuto.core.settings import Settings
    from tenuto.core.team import Cascade, Specialist, Step, Team
    from tenuto.hosting.embedder import Embedder, Embeddings
    from tenuto.hosting.reranker import Ranking, Reranker

__version__ = "0.1.0"
__all__ = [
    "Cascade",
    "ContextOverflowError",
    "Done",
    "DownloadError",
    "Embedder",
    "Embeddings",
    "EngineError",
    "Event",
    "Failed",
    "LimitError",
    "LoadedModel",
    "Logprob",
    "MemoryLimitError",
    "Message",
    "ModelFileError",
    "ModelNotFoundError",
    "Notice",
    "Preview",
    "Progress",
    "PromptProgress",
    "Ranking",
    "Reply",
    "Reranker",
    "Result",
    "ServerError",
    "Settings",
    "SettingsError",
    "Specialist",
    "Stats",
    "Step",
    "StorageError",
    "Team",
    "TemplateError",
    "TenutoError",
    "Text",
    "Timings",
    "ToolCall",
    "UnsupportedModelError",
    "connect",
    "load",
    "load_embedder",
    "load_reranker",
    "paused",
    "preview",
    "restore",
]

# Lightest first. They are imported on demand, so that `tenuto --help` need not wait for NumPy.
_MODULES = (
    "core.errors",
    "core.events",
    "core.messages",
    "core.team",
    "core.settings",
    "api.remote",
    "api.reply",
    "api.preview",
    "api.load",
    "hosting.embedder",
    "hosting.reranker",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module in _MODULES if name in __all__ else ():
            if hasattr(imported := import_module(f"tenuto.{module}"), name):
                return getattr(imported, name)
        raise AttributeError(f"module 'tenuto' has no attribute {name!r}")
