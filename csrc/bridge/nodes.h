// Translates ggml's graph nodes into calls of our kernels.
#pragma once

#include <optional>

#include "bridge/accelerator.h"

namespace tenuto {

// The scratch bytes that a node needs, if we take it. If not, notes what follows from that.
std::optional<size_t> plan_node(Accelerator&, ggml::Tensor& node, int threads);

void compute_node(Accelerator&, const ggml::Tensor& node, const Team&, std::byte* scratch);

}  // namespace tenuto
