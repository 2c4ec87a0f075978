"""What a model takes and how fast it will run, worked out from its header. It loads nothing."""
