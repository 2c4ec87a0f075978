"""Text in and out: from messages to a prompt's tokens, and from an answer's bytes to its text."""
