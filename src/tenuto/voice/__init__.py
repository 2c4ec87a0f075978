"""Speech: the model and a synthesizer take turns on the same cores. Needs the extra `voice`."""
