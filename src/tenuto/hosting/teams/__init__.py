"""Several running models that answer as one: drafters, cascades and specialists."""
