"""The values and errors that every layer speaks, and a few small tools that all may use."""
