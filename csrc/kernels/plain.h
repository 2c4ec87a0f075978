// Matrix products for weights that have no tuned kernel: one dot product for each output. ggml has
// faster ways for batches, but their results depend on the batch.
#pragma once

#include "kernels/kernels.h"

namespace tenuto {

struct PlainFormat {
  size_t input_bytes;                                    // once converted
  void (*convert)(const float*, void*, int64_t values);  // to the type that `dot` wants
  void (*dot)(int values, float* out, size_t, const void* row, size_t, const void* column, size_t,
              int rows);
};

// Needs `input_bytes` of scratch for each input.
void multiply_plain(const Product&, const PlainFormat&, const Team&, std::byte* scratch);

}  // namespace tenuto
