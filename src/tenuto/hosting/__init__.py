"""Which models serve a request, how they share the memory, and their wiring to one engine."""
