"""The values and errors that every layer uses, and a few small tools that all may use."""
