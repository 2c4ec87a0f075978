"""The HTTP server. A request is parsed (`apis`), leases a model (`residents`), and is followed
to its end (`requests`), while its API words the engine's events."""
