// The memory of an accelerated model: weights are packed as they are loaded, so that they exist
// once, in huge pages, and the KV cache becomes resident only as it is used.
#pragma once

#include "bridge/ggml.h"

namespace tenuto {

void install_buffers();

// For weights whose type has a tuned kernel, loaded inside an Accelerator.
ggml::BufferType* packed_buffer_type();

// For weights that are in memory already. What is loaded into one starts with its address there.
ggml::BufferType* borrowed_buffer_type();

inline bool is_packed(const ggml::Tensor& tensor) {
  return tensor.buffer && tensor.buffer->type == packed_buffer_type();
}

// Null if there is no tuned kernel for its type, or its rows are not whole blocks.
inline const Format* format_of(const KernelSet& kernels, const ggml::Tensor& tensor) {
  const Format* format = kernels.format(tensor.type);
  return format && tensor.ne[0] % format->layout.values == 0 ? format : nullptr;
}

inline Packing packing_of(const KernelSet& kernels, const ggml::Tensor& tensor) {
  return {kernels.format(tensor.type)->layout, kernels.lanes, tensor.ne[1], tensor.ne[0],
          tensor.ne[2] * tensor.ne[3]};
}

}  // namespace tenuto
