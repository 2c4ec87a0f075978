"""Ollama's and OpenAI's HTTP APIs, as translators over the library's events."""
