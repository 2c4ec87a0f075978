"""OpenAI's API, under /v1."""

from tenuto.server.apis.openai import completions, embeddings, models, responses
from tenuto.server.apis.openai.errors import OPENAI_ERROR_SCHEMA, openai_error
from tenuto.server.http_api import HttpApi

API = HttpApi(
    prefixes=("/v1",),
    routers=(completions.router, responses.router, embeddings.router, models.router),
    reply_formats=(
        completions.ChatCompletionReply,
        completions.TextCompletionReply,
        responses.ResponsesReply,
    ),
    error_body=openai_error,
    error_schema=OPENAI_ERROR_SCHEMA,
    fields={
        "max_tokens": ("max_completion_tokens", "max_output_tokens", "max_tokens"),
        "messages": ("messages", "input", "prompt"),
        "format": ("response_format", "text.format"),
        "think": ("reasoning_effort", "reasoning.effort"),
        "repeat_penalty": ("repetition_penalty", "repeat_penalty"),
        "top_logprobs": ("top_logprobs", "logprobs"),
    },
)
