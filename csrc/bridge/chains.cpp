#include "bridge/chains.h"

#include "bridge/tensors.h"

namespace tenuto {
namespace {

using ggml::kChainedFlag;
using ggml::Op;
using ggml::Tensor;

constexpr int64_t kSmallValues = 4096;

thread_local Tensor* last_small = nullptr;

// But for copies, ggml shares out whole rows, so one row of any length gains nothing from more
// threads. It fuses a norm with the multiplication after it: those two must get the same answer.
bool is_small(const Tensor& node) {
  const Tensor& written = node.op == Op::SetRows ? *node.src[0] : node;
  const bool copies = node.op == Op::Copy || node.op == Op::Contiguous;
  return (row_count(written) == 1 && !copies) || written.ne[0] * row_count(written) <= kSmallValues;
}

}  // namespace

void plan_chain(Tensor& node, bool ours) {
  if (node.flags & kChainedFlag) {  // by an earlier run of the same graph
    node.flags = (node.flags & ~kChainedFlag) | ggml::kComputeFlag;
    node.extra = nullptr;
  }
  if (ggml::is_view(node.op) || !(node.flags & ggml::kComputeFlag)) return;
  if (node.ne[0] * row_count(node) == 0) return;
  if (ours || !ggml::api.row_wise.count(node.op) || !is_small(node)) return end_chain();

  if (last_small) {
    last_small->flags |= kChainedFlag;
    last_small->extra = &node;
    node.flags = (node.flags & ~ggml::kComputeFlag) | kChainedFlag;
  }
  last_small = &node;
}

void end_chain() { last_small = nullptr; }

bool compute_chain(const ggml::ComputeParams& params, Tensor& first) {
  if (!(first.flags & kChainedFlag)) return false;
  if (params.ith > 0) return true;
  ggml::ComputeParams alone = params;
  alone.nth = 1;
  for (Tensor* node = &first; node; node = static_cast<Tensor*>(node->extra))
    ggml::api.row_wise.at(node->op)(&alone, node);
  return true;
}

}  // namespace tenuto
