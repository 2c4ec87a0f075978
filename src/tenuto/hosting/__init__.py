"""Carries a Plan out: loads weights, and wires them to an engine. Start at `loading`."""
