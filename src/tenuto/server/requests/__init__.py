"""A request for text after it is parsed, in any API: its lease, and what was sent to whom."""
