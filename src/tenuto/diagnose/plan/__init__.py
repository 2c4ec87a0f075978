"""`tenuto plan`: a model's header from wherever the model is, and its forecast in words."""
