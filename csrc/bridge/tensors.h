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

inline int64_t value_count(const ggml::Tensor& tensor) { return tensor.ne[0] * row_count(tensor); }

inline bool has_dense_floats(const ggml::Tensor& tensor) {
  size_t stride = sizeof(float);
  for (int i = 0; i < 4; stride *= tensor.ne[i++])
    if (tensor.ne[i] > 1 && tensor.nb[i] != stride) return false;
  return tensor.type == Type::F32;
}

inline float* floats_at(const ggml::Tensor& tensor, int64_t i, int64_t j, int64_t k) {
  return reinterpret_cast<float*>(rows_of(&tensor).at(i, j, k));
}

inline int32_t int_at(const ggml::Tensor& tensor, int64_t i, int64_t j, int64_t k = 0) {
  return *reinterpret_cast<const int32_t*>(rows_of(&tensor).at(j, k, 0) + i * tensor.nb[0]);
}

inline float float_parameter(const ggml::Tensor& node, int i) {
  float value;
  std::memcpy(&value, &node.op_params[i], sizeof value);
  return value;
}

// The tensor whose memory a view is of.
inline const ggml::Tensor& root_of(const ggml::Tensor& tensor) {
  return tensor.view_src ? *tensor.view_src : tensor;
}

inline bool is_product(const ggml::Tensor& node) {
  return node.op == ggml::Op::MulMat || node.op == ggml::Op::MulMatId;
}

// The conversion that ggml lacks for F32.
template <class From, class To>
void copy_floats(const From* from, To* to, int64_t count) {
  std::memcpy(to, from, count * sizeof(float));
}

}  // namespace tenuto
