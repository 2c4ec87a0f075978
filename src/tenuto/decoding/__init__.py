"""Decoders: each chooses the next tokens of one generation, a round at a time."""
