"""The step loop, with its scheduler and cache."""
