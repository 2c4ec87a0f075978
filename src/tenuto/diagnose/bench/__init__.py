"""`tenuto bench`: Tenuto beside llama.cpp's own kernels, in alternating runs."""
