"""A fast local LLM engine for people without a big GPU.

with tenuto.load("smollm2:360m") as model:
    for text in model.chat("Why is the sky blue?"):
        print(text, end="")
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tenuto.embedder import Embedder, Embeddings, load_embedder
    from tenuto.errors import (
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
    from tenuto.events import (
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
    from tenuto.loaded import LoadedModel
    from tenuto.messages import Message
    from tenuto.previewing import preview
    from tenuto.remote import ServerError, connect
    from tenuto.reply import Reply
    from tenuto.runtime import load, paused, restore
    from tenuto.settings import Settings
    from tenuto.team import Cascade, Specialist, Step, Team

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
    "Reply",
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
    "paused",
    "preview",
    "restore",
]

# Lightest first. They are imported on demand, so that `tenuto --help` need not wait for NumPy.
_MODULES = (
    "errors",
    "events",
    "messages",
    "team",
    "settings",
    "remote",
    "reply",
    "previewing",
    "runtime",
    "embedder",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module in _MODULES if name in __all__ else ():
            if hasattr(imported := import_module(f"tenuto.{module}"), name):
                return getattr(imported, name)
        raise AttributeError(f"module 'tenuto' has no attribute {name!r}")
