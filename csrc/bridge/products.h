// MUL_MAT and MUL_MAT_ID, as nodes.h plans and computes every node.
#pragma once

#include <optional>

#include "bridge/accelerator.h"

namespace tenuto {

std::optional<size_t> plan_product(Accelerator&, ggml::Tensor& node, int threads);

// The next product that this thread plans must encode its input, even if the last one had the same.
void forget_encoded();

void compute_product(Accelerator&, const ggml::Tensor& node, const Team&, std::byte* scratch);

}  // namespace tenuto
