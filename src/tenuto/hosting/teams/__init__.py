"""Several models on one host. One model alone never runs this code."""
