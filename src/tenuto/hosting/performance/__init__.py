"""Measures this machine, and warns when a loaded model will be slow, or is."""
