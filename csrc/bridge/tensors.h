// Ways into ggml's tensors.
#pragma once

#include <cstring>

#include "bridge/buffers.h"

namespace tenuto {

inline Rows rows_of(const ggml::Tensor* tensor) {
  return tensor ? Rows{tensor->data, {tensor->nb[1], tensor->nb[2], tensor->nb[3]}} : Rows{};
}

inline int64_t row_count(const ggml::Tensor& tensor) {
  return tensor.ne[1] * tensor.ne[2] * tensor.ne[3];
}

inline bool has_float_rows(const ggml::Tensor& tensor) {
  return tensor.type == Type::F32 && tensor.nb[0] == sizeof(float);
}

inline float* floats_at(const ggml::Tensor& tensor, int64_t i, int64_t j, int64_t k) {
  return reinterpret_cast<float*>(rows_of(&tensor).at(i, j, k));
}

inline int32_t int_at(const ggml::Tensor& tensor, int64_t i, int64_t j, int64_t k = 0) {
  return *reinterpret_cast<const int32_t*>(rows_of(&tensor).at(j, k, 0) + i * tensor.nb[0]);
}

// Indexed by [0, matrix, outer matrix].
inline Rows matrices_of(const KernelSet& kernels, const ggml::Tensor& weights) {
  if (!is_packed(weights)) return rows_of(&weights);
  const size_t bytes = packing_of(kernels, weights).bytes();
  return {weights.data, {0, bytes, bytes * weights.ne[2]}};
}

// The conversion that ggml lacks for F32.
template <class From, class To>
void copy_floats(const From* from, To* to, int64_t count) {
  std::memcpy(to, from, count * sizeof(float));
}

}  // namespace tenuto
