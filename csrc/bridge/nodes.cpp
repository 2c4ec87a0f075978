#include "bridge/nodes.h"

#include <cstring>

#include "bridge/buffers.h"
#include "bridge/products.h"
#include "bridge/tensors.h"

namespace tenuto {
namespace {

using ggml::api;
using ggml::Op;
using ggml::Tensor;
using Scratch = std::optional<size_t>;

// This thread's part of them.
template <class Visit>
void for_each_row(const Tensor& node, const Team& team, Visit visit) {
  const Range mine = team.part(row_count(node));
  for (int64_t n = mine.begin; n < mine.end; n++)
    visit(n % node.ne[1], n / node.ne[1] % node.ne[2], n / node.ne[1] / node.ne[2]);
}

// GET_ROWS, for a packed table of embeddings.

Scratch plan_lookup(const Tensor& node, int threads) {
  const Tensor& table = *node.src[0];
  if (!is_packed(table) || !has_float_rows(node)) return {};
  return table.nb[1] * threads;
}

void compute_lookup(const KernelSet& kernels, const Tensor& node, const Team& team,
                    std::byte* scratch) {
  const Tensor &table = *node.src[0], &indices = *node.src[1];
  const Packing packing = packing_of(kernels, table);
  const auto to_floats =
      table.type == Type::F32 ? copy_floats<void, float> : api.type_traits(table.type)->to_float;
  std::byte* row = scratch + team.index * table.nb[1];
  for_each_row(node, team, [&](int64_t i, int64_t j, int64_t k) {
    packing.unpack_row(matrices_of(kernels, table).at(0, j, k), int_at(indices, i, j, k), row);
    to_floats(row, floats_at(node, i, j, k), table.ne[0]);
  });
}

// MUL, of each row by one number, as experts' outputs are weighted. ggml makes a call for every
// value.

bool scales_rows(const Tensor& node) {
  const Tensor &rows = *node.src[0], &factors = *node.src[1];
  return has_float_rows(node) && has_float_rows(rows) && factors.type == Type::F32 &&
         node.ne[0] > 1 && factors.ne[0] == 1 && row_count(factors) == row_count(node);
}

void compute_scaling(const Tensor& node, const Team& team) {
  for_each_row(node, team, [&](int64_t i, int64_t j, int64_t k) {
    const float *from = floats_at(*node.src[0], i, j, k),
                factor = *floats_at(*node.src[1], i, j, k);
    float* to = floats_at(node, i, j, k);
    for (int64_t at = 0, width = node.ne[0]; at < width; at++) to[at] = from[at] * factor;
  });
}

// FLASH_ATTN_EXT.

// A dimension of size 1 serves every index.
Rows broadcast_rows(const Tensor* tensor) {
  Rows rows = rows_of(tensor);
  if (tensor && tensor->ne[3] == 1) rows.stride[2] = 0;
  return rows;
}

Attention::Cache cache_of(const Tensor& tensor) {
  return {broadcast_rows(&tensor), tensor.type, int(tensor.ne[0]),
          ggml::row_bytes(tensor.type, tensor.ne[0]), api.type_traits(tensor.type)->to_float};
}

Attention attention_of(const Tensor& node) {
  const Tensor &queries = *node.src[0], &keys = *node.src[1], &values = *node.src[2];
  const Tensor *mask = node.src[3], *sinks = node.src[4], *cells = node.src[5];
  Attention op{};
  op.slices = queries.ne[3], op.tokens = queries.ne[1];
  op.columns = cells ? cells->ne[0] : keys.ne[1];
  op.heads = int(queries.ne[2]), op.kv_heads = int(keys.ne[2]);
  op.queries = rows_of(&queries);
  op.out = {node.data, {node.nb[2], node.nb[1], node.nb[3]}};
  op.keys = cache_of(keys), op.values = cache_of(values);
  op.mask = broadcast_rows(mask);
  if (cells) op.cells = {cells->data, {0, 0, cells->nb[1]}};
  if (sinks) op.sinks = reinterpret_cast<const float*>(sinks->data);
  std::memcpy(&op.scale, &node.op_params[0], sizeof(float));
  std::memcpy(&op.max_bias, &node.op_params[1], sizeof(float));
  std::memcpy(&op.soft_cap, &node.op_params[2], sizeof(float));
  return op;
}

Scratch plan_attention(const KernelSet& kernels, const Tensor& node, int threads) {
  const Tensor &queries = *node.src[0], &keys = *node.src[1], &values = *node.src[2];
  const Tensor* mask = node.src[3];
  const auto fits_slices = [&](const Tensor& t) {
    return t.ne[3] == 1 || t.ne[3] == queries.ne[3];
  };
  const auto is_cache = [&](const Tensor& t) {
    return fits_slices(t) && api.type_traits(t.type)->to_float;
  };
  const bool known = has_float_rows(queries) && has_float_rows(node) && is_cache(keys) &&
                     is_cache(values) && keys.ne[2] == values.ne[2] &&
                     (!mask || (mask->type == Type::F16 && mask->ne[2] == 1 && fits_slices(*mask)));
  if (!known) return {};
  return kernels.attention_scratch_bytes(attention_of(node), threads);
}

Scratch scratch_for(Accelerator& accelerator, Tensor& node, int threads) {
  switch (node.op) {
    case Op::MulMat:
    case Op::MulMatId:
      return plan_product(accelerator, node, threads);
    case Op::Mul:
      return scales_rows(node) ? Scratch(0) : Scratch();
    case Op::GetRows:
      return plan_lookup(node, threads);
    case Op::FlashAttention:
      return plan_attention(accelerator.kernels, node, threads);
    default:
      return {};
  }
}

// A softmax with a mask is attention done in pieces, which sums cells in the cache's order.
bool stock_depends_on_batch(const Tensor& node) {
  return node.op == Op::MulMat || node.op == Op::MulMatId || node.op == Op::FlashAttention ||
         (node.op == Op::SoftMax && node.src[1]);
}

}  // namespace

Scratch plan_node(Accelerator& accelerator, Tensor& node, int threads) {
  if (node.ne[0] * row_count(node) == 0) return {};  // ggml skips it
  const Scratch scratch = scratch_for(accelerator, node, threads);
  if (node.view_src && !ggml::is_view(node.op)) forget_encoded();  // it writes in place
  if (!scratch && stock_depends_on_batch(node)) accelerator.declined = node.name;
  if (scratch && accelerator.pager) accelerator.pager->expect(node);

  for (const Tensor* source : node.src) {
    if (!source) continue;
    const bool understood = scratch && source == node.src[0] && !source->view_src;
    if (!understood && is_packed(source->view_src ? *source->view_src : *source))
      accelerator.misread = source->name;
  }
  return scratch;
}

void compute_node(Accelerator& accelerator, const Tensor& node, const Team& team,
                  std::byte* scratch) {
  const KernelSet& kernels = accelerator.kernels;
  if (node.op == Op::FlashAttention) return kernels.attend(attention_of(node), team, scratch);
  if (node.op == Op::GetRows) return compute_lookup(kernels, node, team, scratch);
  if (node.op == Op::Mul) return compute_scaling(node, team);
  compute_product(accelerator, node, team, scratch);
}

}  // namespace tenuto
