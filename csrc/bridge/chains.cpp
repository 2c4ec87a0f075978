#include "bridge/chains.h"

#include "bridge/tensors.h"

namespace tenuto {
namespace {

using ggml::Tensor;

constexpr int32_t kChained = 1 << 20;  // a flag that ggml does not use; `extra` is the next node
constexpr int64_t kSmallValues = 4096;

thread_local Tensor* last_small = nullptr;

// ggml shares out whole rows, so one row of any length gains nothing from more threads. Only the
// shape counts: ggml fuses a norm with the product after it, and both must be chained or neither.
bool is_small(const Tensor& node) {
  const Tensor& written = node.op == ggml::Op::SetRows ? *node.src[0] : node;
  return row_count(written) == 1 || written.ne[0] * row_count(written) <= kSmallValues;
}

}  // namespace

void plan_chain(Tensor& node, bool ours) {
  if (node.flags & kChained) {  // by an earlier run of the same graph
    node.flags = (node.flags & ~kChained) | ggml::kComputeFlag;
    node.extra = nullptr;
  }
  if (ggml::is_view(node.op) || !(node.flags & ggml::kComputeFlag)) return;
  if (node.ne[0] * row_count(node) == 0) return;
  if (ours || !ggml::api.row_wise.count(node.op) || !is_small(node)) return end_chain();

  if (last_small) {
    last_small->flags |= kChained;
    last_small->extra = &node;
    node.flags = (node.flags & ~ggml::kComputeFlag) | kChained;
  }
  last_small = &node;
}

void end_chain() { last_small = nullptr; }

bool compute_chain(const ggml::ComputeParams& params, Tensor& first) {
  if (!(first.flags & kChained)) return false;
  if (params.ith > 0) return true;
  ggml::ComputeParams alone = params;
  alone.nth = 1;
  for (Tensor* node = &first; node; node = static_cast<Tensor*>(node->extra))
    ggml::api.row_wise.at(node->op)(&alone, node);
  return true;
}

}  // namespace tenuto
