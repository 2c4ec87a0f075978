"""How each coding agent is pointed at a server: by flags and variables, and by no file."""

import json
from collections.abc import Callable
from typing import NamedTuple

KEY_VARIABLE = "TENUTO_API_KEY"

_PATIENCE_MS = 3_600_000  # on a small machine, an agent's first prompt takes many minutes


class Target(NamedTuple):
    url: str
    model: str
    context: int
    key: str


class Launch(NamedTuple):
    package: str  # on npm
    flags: list[str]
    variables: dict[str, str]


def _codex(target: Target) -> Launch:
    provider = {
        "name": "Tenuto",
        "base_url": f"{target.url}/v1",
        "wire_api": "responses",
        "env_key": KEY_VARIABLE,
    }
    settings: dict[str, object] = {
        **{f"model_providers.tenuto.{name}": value for name, value in provider.items()},
        "model_provider": "tenuto",
        "model": target.model,
        "model_context_window": target.context,
        "web_search": "disabled",
    }
    pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in settings.items())
    flags = [word for pair in pairs for word in ("-c", pair)]
    return Launch("@openai/codex", flags, {KEY_VARIABLE: target.key})


def _claude(target: Target) -> Launch:
    roles = (f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("OPUS", "SONNET", "HAIKU"))
    variables = {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_AUTH_TOKEN": target.key,
        "ANTHROPIC_API_KEY": "",  # the user's own must not go to another server
        **dict.fromkeys((*roles, "CLAUDE_CODE_SUBAGENT_MODEL"), target.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.context // 8),
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "CLAUDE_CODE_TOTAL_TOKENS_REMINDER": "off",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "API_TIMEOUT_MS": str(_PATIENCE_MS),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(_PATIENCE_MS),
    }
    return Launch("@anthropic-ai/claude-code", ["--model", target.model], variables)


def _opencode(target: Target) -> Launch:
    limit = {"context": target.context, "output": target.context // 8}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Tenuto",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": f"{{env:{KEY_VARIABLE}}}"},
        "models": {target.model: {"limit": limit}},
    }
    models = dict.fromkeys(("model", "small_model"), f"tenuto/{target.model}")
    config = json.dumps({"provider": {"tenuto": provider}, **models})
    return Launch("opencode-ai", [], {"OPENCODE_CONFIG_CONTENT": config, KEY_VARIABLE: target.key})


AGENTS: dict[str, Callable[[Target], Launch]] = {
    "codex": _codex,
    "claude": _claude,
    "opencode": _opencode,
}
