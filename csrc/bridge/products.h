// MUL_MAT and MUL_MAT_ID, as nodes.h plans and computes every node.
#pragma once

#include <optional>

#include "bridge/accelerator.h"

namespace tenuto {

std::optional<size_t> plan_product(Accelerator&, const ggml::Tensor& node, int threads);

void compute_product(Accelerator&, const ggml::Tensor& node, const Team&, std::byte* scratch);

}  // namespace tenuto
