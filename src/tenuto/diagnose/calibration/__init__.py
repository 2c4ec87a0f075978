"""Measures what a smaller model does for a larger one on this machine, and recommends a team."""
