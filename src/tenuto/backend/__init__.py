"""The only code that calls libllama and ggml."""
