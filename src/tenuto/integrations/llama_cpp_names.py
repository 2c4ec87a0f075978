"""llama-cpp-python's keyword arguments as Tenuto's. Tenuto's own may stand among them.

Those that only tune its speed are dropped. One that would change the answer is an error.
"""

from collections.abc import Mapping
from typing import Any

from tenuto.core.errors import SettingsError
from tenuto.core.options import LimitsChanges, LoadChanges
from tenuto.core.settings import Settings

_LOADING = {"n_ctx": "context", "n_threads": "threads", "verbose": "progress"}
_SAMPLING = {"seed": "seed", "last_n_tokens_size": "repeat_last_n"}  # given when loading
_TUNING = {
    "n_batch", "n_ubatch", "n_threads_batch", "use_mmap", "use_mlock", "f16_kv", "flash_attn",
    "offload_kqv", "op_offload", "swa_full", "no_perf", "logits_all", "main_gpu", "split_mode",
    "type_k", "type_v", "draft_model",
    "chat_format",  # LlamaCPP never uses it
}  # fmt: skip
_WITHOUT_EFFECT = {"echo": False, "typical_p": 1, "tfs_z": 1, "mirostat_mode": 0}
_UNUSED = {"stream", "model", "mirostat_tau", "mirostat_eta"}
_DEFAULTS = {"top_p": 0.95, "min_p": 0.05, "top_k": 40, "repeat_penalty": 1.0}


def load_keywords(model_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """For `tenuto.load`."""
    own = {"template", "progress", "draft", "cascade"}
    own |= {*LoadChanges.__annotations__, *LimitsChanges.__annotations__}
    keywords: dict[str, Any] = {}
    for name, value in model_kwargs.items():
        if value is None or name in _TUNING or name in _SAMPLING:
            continue
        if name == "n_gpu_layers":
            keywords |= {0: {"device": "cpu"}, -1: {}}.get(value, {"gpu_layers": value})
        elif name == "numa" and isinstance(value, int):
            keywords["numa"] = "auto"
        elif name in _LOADING:
            keywords[_LOADING[name]] = value if name == "verbose" else value or None
        elif name in own:
            keywords[name] = value
        else:
            raise SettingsError(f"Tenuto has nothing like {name!r}. Remove it from model_kwargs.")
    return keywords


def settings_of(model_kwargs: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """For `chat` and `complete`. As in llama-cpp-python, a length of 0 or less is no limit."""
    settings: dict[str, Any] = _DEFAULTS | {
        ours: model_kwargs[name] for name, ours in _SAMPLING.items() if name in model_kwargs
    }
    for name, value in given.items():
        if not (value is None or name in _UNUSED or _WITHOUT_EFFECT.get(name) == value):
            settings[name] = value
    if isinstance(limit := settings.get("max_tokens"), int) and limit <= 0:
        settings["max_tokens"] = -1
    if type(settings.get("logprobs")) is int:
        settings |= {"logprobs": True, "top_logprobs": settings["logprobs"]}
    Settings().updated(settings)
    return settings
