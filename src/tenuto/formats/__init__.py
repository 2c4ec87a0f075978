"""GGUF headers, and events as JSON."""
