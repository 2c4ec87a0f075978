# Included into llama.cpp's own build (see the Makefile). Tenuto calls libllama and ggml only,
# so the `common` library, about half of the compile time, is left out.
set(LLAMA_BUILD_COMMON OFF)
