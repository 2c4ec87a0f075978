"""Divides memory among models, and predicts their speed. All of it is pure: start at `planner`."""
