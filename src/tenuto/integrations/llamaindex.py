"""For LlamaIndex: an `LLM` that takes the arguments of its `LlamaCPP`, and a reranker."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from pydantic import PrivateAttr

from tenuto.api.load import load, load_reranker
from tenuto.api.model import LoadedModel
from tenuto.api.reply import Reply
from tenuto.core.errors import SettingsError
from tenuto.core.events import Result
from tenuto.core.options import LimitsChanges, LoadChanges
from tenuto.core.settings import Settings
from tenuto.hosting.reranker import Reranker

try:
    from llama_index.core.base.llms import generic_utils
    from llama_index.core.base.llms.types import (
        ChatMessage,
        ChatResponse,
        ChatResponseAsyncGen,
        ChatResponseGen,
        CompletionResponse,
        CompletionResponseAsyncGen,
        CompletionResponseGen,
        ImageBlock,
        LLMMetadata,
        TextBlock,
        ThinkingBlock,
    )
    from llama_index.core.constants import (
        DEFAULT_CONTEXT_WINDOW,
        DEFAULT_NUM_OUTPUTS,
        DEFAULT_TEMPERATURE,
    )
    from llama_index.core.llms.callbacks import llm_chat_callback, llm_completion_callback
    from llama_index.core.llms.llm import LLM, default_completion_to_prompt
    from llama_index.core.postprocessor.types import BaseNodePostprocessor
    from llama_index.core.schema import MetadataMode, NodeWithScore, QueryBundle
    from llama_index.core.utils import get_cache_dir
except ImportError as error:
    raise ImportError(
        'This needs LlamaIndex. In Tenuto\'s folder, run: pip install ".[llamaindex]"',
        name=error.name,
    ) from error

__all__ = ["LlamaCPP", "Tenuto"]

# llama-cpp-python's keywords are translated, and Tenuto's own may stand among them. Those that
# only tune its speed are dropped. One that would change the answer is an error.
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


class Tenuto(LLM):
    """Without `messages_to_prompt`, chats use the model's own template.

    `model_path` may be any reference that `tenuto.load` takes, such as a team file.
    """

    model_url: str | None
    model_path: str
    temperature: float
    max_new_tokens: int | None
    context_window: int
    generate_kwargs: dict[str, Any]
    model_kwargs: dict[str, Any]
    verbose: bool

    _model: LoadedModel

    def __init__(
        self,
        model_url: str | None = None,
        model_path: str | Path | None = None,
        temperature: float = DEFAULT_TEMPERATURE,
        max_new_tokens: int | None = DEFAULT_NUM_OUTPUTS,
        context_window: int = DEFAULT_CONTEXT_WINDOW,
        callback_manager: Any = None,
        generate_kwargs: Mapping[str, Any] | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
        verbose: bool = True,
        **common: Any,
    ) -> None:
        """`common` are those of every `LLM`, such as `system_prompt` and `messages_to_prompt`."""
        generating, loading = dict(generate_kwargs or {}), dict(model_kwargs or {})
        # A mistake should not wait for a download.
        settings_of(loading, generating | {"temperature": temperature})
        keywords = load_keywords({"n_ctx": context_window, "verbose": verbose} | loading)
        model = load(_reference(model_url, model_path), **keywords)
        own: dict[str, Any] = {
            "model_url": model_url,
            "model_path": str(model.path),
            "temperature": temperature,
            "max_new_tokens": max_new_tokens,
            "context_window": model.context,
            "generate_kwargs": generating,
            "model_kwargs": loading,
            "verbose": verbose,
        }
        super().__init__(callback_manager=callback_manager, **own | common)
        self._model = model

    @classmethod
    def class_name(cls) -> str:
        return "Tenuto_llm"

    @property
    def metadata(self) -> LLMMetadata:
        formats_itself = self.completion_to_prompt is not default_completion_to_prompt
        return LLMMetadata(
            context_window=self.context_window,
            num_output=self.max_new_tokens or DEFAULT_NUM_OUTPUTS,
            model_name=self.model_path,
            is_chat_model=self._uses_template and not formats_itself,
        )

    def close(self) -> None:
        """Frees the model's memory now, and not when the last reference goes."""
        self._model.close()

    @llm_chat_callback()
    def chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        return _as_chat(_whole(self._chat(messages, kwargs)))

    @llm_chat_callback()
    def stream_chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponseGen:
        return (_as_chat(part) for part in _parts(self._chat(messages, kwargs)))

    @llm_chat_callback()
    async def achat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        return _as_chat(await _whole_async(await asyncio.to_thread(self._chat, messages, kwargs)))

    @llm_chat_callback()
    async def astream_chat(
        self, messages: Sequence[ChatMessage], **kwargs: Any
    ) -> ChatResponseAsyncGen:
        reply = await asyncio.to_thread(self._chat, messages, kwargs)
        return (_as_chat(part) async for part in _parts_async(reply))

    @llm_completion_callback()
    def complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponse:
        return _whole(self._complete(prompt, formatted, kwargs))

    @llm_completion_callback()
    def stream_complete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> CompletionResponseGen:
        return _parts(self._complete(prompt, formatted, kwargs))

    @llm_completion_callback()
    async def acomplete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> CompletionResponse:
        return await _whole_async(
            await asyncio.to_thread(self._complete, prompt, formatted, kwargs)
        )

    @llm_completion_callback()
    async def astream_complete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> CompletionResponseAsyncGen:
        return _parts_async(await asyncio.to_thread(self._complete, prompt, formatted, kwargs))

    @property
    def _uses_template(self) -> bool:
        return self.messages_to_prompt is generic_utils.messages_to_prompt

    def _chat(self, messages: Sequence[ChatMessage], kwargs: dict[str, Any]) -> Reply:
        if self.messages_to_prompt and not self._uses_template:
            return self._complete(self.messages_to_prompt(messages), True, kwargs)
        return self._model.chat(list(map(_message, messages)), **self._settings(kwargs))

    def _complete(self, prompt: str, formatted: bool, kwargs: dict[str, Any]) -> Reply:
        if self.completion_to_prompt and not formatted:
            prompt = self.completion_to_prompt(prompt)
        return self._model.complete(prompt, **self._settings(kwargs))

    def _settings(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """LlamaIndex hands on keywords that are meant for other LLMs, and those are passed over."""
        own = {"temperature": self.temperature, "max_tokens": self.max_new_tokens}
        known = {setting.name for setting in fields(self._model.defaults)}
        given = {name: value for name, value in kwargs.items() if name in known}
        return settings_of(self.model_kwargs, self.generate_kwargs | own | given)


LlamaCPP = Tenuto


class TenutoRerank(BaseNodePostprocessor):
    """Keeps the `top_n` nodes that a cross-encoder finds best for the query."""

    model: str = "cross-encoder/ms-marco-MiniLM-L6-v2"
    top_n: int = 2
    _reranker: Reranker = PrivateAttr()

    def model_post_init(self, context: object) -> None:
        self._reranker = load_reranker(self.model)

    def close(self) -> None:
        self._reranker.close()

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        if query_bundle is None:
            raise SettingsError("A reranker needs the query. Give query_str or query_bundle.")
        texts = [one.node.get_content(MetadataMode.EMBED) for one in nodes]
        ranking = self._reranker.rerank(query_bundle.query_str, texts, top_n=self.top_n)
        return [NodeWithScore(node=nodes[n].node, score=score) for n, score in ranking.results]


def load_keywords(model_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Translates `model_kwargs` into keywords for `tenuto.load`."""
    own = {"template", "adapter", "projector", "progress", "draft", "cascade"}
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
    """Keywords for `chat` and `complete`. As in llama-cpp-python, max_tokens <= 0 is no limit."""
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


def _reference(url: str | None, path: str | Path | None) -> str | Path:
    """The model to load. It reuses a file that LlamaIndex's `LlamaCPP` has downloaded."""
    if path is not None:
        return path
    if not url:
        raise SettingsError('Name a model: model_path="smollm2:360m", a file, or a model_url.')
    earlier = Path(get_cache_dir(), "models", url.rpartition("/")[2])
    return earlier if earlier.is_file() else url


def _message(message: ChatMessage) -> dict[str, Any]:
    parts: list[object] = []
    for block in message.blocks:
        if isinstance(block, TextBlock):
            parts.append(block.text)
        elif isinstance(block, ImageBlock):
            parts.append({"type": "image", "image": block.resolve_image().read()})
        elif not isinstance(block, ThinkingBlock):
            raise SettingsError("A message holds more than text and images. Leave that out.")
    role = {"model": "assistant", "chatbot": "assistant"}.get(message.role.value)
    return {"role": role or message.role.value, "content": parts}


def _whole(reply: Reply) -> CompletionResponse:
    with reply:
        return _response(reply.result())


async def _whole_async(reply: Reply) -> CompletionResponse:
    async with reply:
        return _response(await reply)


def _parts(reply: Reply) -> CompletionResponseGen:
    with reply:
        text = ""
        for delta in reply:
            yield CompletionResponse(text=(text := text + delta), delta=delta, raw=_raw(delta))
        yield _response(reply.result(), delta="")


async def _parts_async(reply: Reply) -> CompletionResponseAsyncGen:
    async with reply:
        text = ""
        async for delta in reply:
            yield CompletionResponse(text=(text := text + delta), delta=delta, raw=_raw(delta))
        yield _response(await reply, delta="")


def _response(result: Result, delta: str | None = None) -> CompletionResponse:
    read, written = result.timings.cache_n + result.timings.prompt_n, len(result.tokens)
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    raw = _raw(result.text if delta is None else delta, result.finish_reason)
    raw |= {"usage": usage, "timings": asdict(result.timings)}
    if result.tokens_by_model:
        raw["tokens_by_model"] = dict(result.tokens_by_model)
    return CompletionResponse(text=result.text, delta=delta, raw=raw)


def _raw(text: str, finish_reason: str | None = None) -> dict[str, Any]:
    """A response in llama-cpp-python's shape, which token counters read."""
    return {"choices": [{"index": 0, "text": text, "finish_reason": finish_reason}]}


def _as_chat(response: CompletionResponse) -> ChatResponse:
    message = ChatMessage(role="assistant", content=response.text)
    return ChatResponse(message=message, delta=response.delta, raw=response.raw)
