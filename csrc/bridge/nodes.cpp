#include "bridge/nodes.h"

#include <cstring>
#include <utility>

#include "bridge/buffers.h"
#include "kernels/plain.h"

namespace tenuto {
namespace {

using ggml::api;
using ggml::Op;
using ggml::Tensor;
using Scratch = std::optional<size_t>;

Rows rows_of(const Tensor* tensor) {
  return tensor ? Rows{tensor->data, {tensor->nb[1], tensor->nb[2], tensor->nb[3]}} : Rows{};
}

int64_t row_count(const Tensor& tensor) { return tensor.ne[1] * tensor.ne[2] * tensor.ne[3]; }

bool has_float_rows(const Tensor& tensor) {
  return tensor.type == Type::F32 && tensor.nb[0] == sizeof(float);
}

float* floats_at(const Tensor& tensor, int64_t i, int64_t j, int64_t k) {
  return reinterpret_cast<float*>(rows_of(&tensor).at(i, j, k));
}

int32_t int_at(const Tensor& tensor, int64_t i, int64_t j, int64_t k = 0) {
  return *reinterpret_cast<const int32_t*>(rows_of(&tensor).at(j, k, 0) + i * tensor.nb[0]);
}

// Indexed by [0, matrix, outer matrix].
Rows matrices_of(const KernelSet& kernels, const Tensor& weights) {
  if (!is_packed(weights)) return rows_of(&weights);
  const size_t bytes = packing_of(kernels, weights).bytes();
  return {weights.data, {0, bytes, bytes * weights.ne[2]}};
}

// MUL_MAT and MUL_MAT_ID.

void copy_floats(const float* from, void* to, int64_t count) {
  std::memcpy(to, from, count * sizeof(float));
}

PlainFormat plain_format(const Tensor& weights) {
  const ggml::CpuTypeTraits* traits = api.cpu_type_traits(weights.type);
  const Type wanted = traits->vec_dot_type;
  return {weights.nb[1], ggml::row_bytes(wanted, weights.ne[0]),
          wanted == Type::F32 ? copy_floats : api.cpu_type_traits(wanted)->from_float,
          traits->vec_dot};
}

Scratch plan_product(const KernelSet& kernels, const Tensor& node, int threads) {
  const Tensor& weights = *node.src[0];
  if (!has_float_rows(*node.src[1]) || !has_float_rows(node)) return {};
  if (is_packed(weights))
    return kernels.format(weights.type)->scratch_bytes(weights.ne[0], row_count(node), threads);
  const PlainFormat format = plain_format(weights);
  if (!format.dot || !format.convert) return {};
  return format.column_bytes * row_count(node);
}

// Each thread makes its own: that is quicker than waiting for one to share it.
struct ProductLists {
  std::vector<Product::Group> groups;
  std::vector<Product::Column> columns;
  std::vector<int64_t> next_column;  // of each expert

  // A matrix serves as many consecutive planes of the input as there are planes for each.
  void list_dense(const Tensor& node, const Rows& matrices) {
    const Tensor &weights = *node.src[0], &in = *node.src[1];
    groups.clear(), columns.clear();
    for (int64_t k = 0; k < in.ne[3]; k++)
      for (int64_t j = 0; j < in.ne[2]; j++) {
        const std::byte* matrix =
            matrices.at(0, j / (in.ne[2] / weights.ne[2]), k / (in.ne[3] / weights.ne[3]));
        if (groups.empty() || groups.back().weights != matrix)
          groups.push_back({matrix, int64_t(columns.size()), 0});
        groups.back().columns += in.ne[1];
        for (int64_t i = 0; i < in.ne[1]; i++)
          columns.push_back({floats_at(in, i, j, k), floats_at(node, i, j, k)});
      }
  }

  // A counting sort of the (slot, token) pairs by the expert that was chosen for each.
  void list_experts(const Tensor& node, const Rows& matrices) {
    const Tensor &in = *node.src[1], &chosen = *node.src[2];
    const auto for_each_choice = [&](auto visit) {
      for (int64_t token = 0; token < chosen.ne[1]; token++)
        for (int64_t slot = 0; slot < chosen.ne[0]; slot++)
          visit(next_column.at(int_at(chosen, slot, token)), slot, token);
    };
    next_column.assign(node.src[0]->ne[2], 0);
    for_each_choice([](int64_t& count, int64_t, int64_t) { count++; });

    groups.clear();
    int64_t total = 0;
    for (size_t expert = 0; expert < next_column.size(); expert++) {
      const int64_t count = std::exchange(next_column[expert], total);
      if (count) groups.push_back({matrices.at(0, expert, 0), total, count});
      total += count;
    }
    columns.resize(total);
    for_each_choice([&](int64_t& next, int64_t slot, int64_t token) {
      columns[next++] = {floats_at(in, slot % in.ne[1], token, 0), floats_at(node, slot, token, 0)};
    });
  }
};

void compute_product(const Accelerator& accelerator, const Tensor& node, const Team& team,
                     std::byte* scratch) {
  const KernelSet& kernels = accelerator.kernels;
  thread_local ProductLists threads_lists;
  ProductLists& lists = threads_lists;
  const Tensor& weights = *node.src[0];
  if (node.op == Op::MulMat)
    lists.list_dense(node, matrices_of(kernels, weights));
  else
    lists.list_experts(node, matrices_of(kernels, weights));

  const Product product{weights.ne[1],        weights.ne[0],
                        lists.groups.data(),  int64_t(lists.groups.size()),
                        lists.columns.data(), int64_t(lists.columns.size())};
  if (accelerator.pager) accelerator.pager->fetch(node, product, team);
  if (is_packed(weights))
    kernels.format(weights.type)->multiply(product, team, scratch);
  else
    multiply_plain(product, plain_format(weights), team, scratch);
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
  std::byte* row = scratch + team.index * table.nb[1];
  const Range mine = team.part(row_count(node));
  for (int64_t n = mine.begin; n < mine.end; n++) {
    const int64_t i = n % node.ne[1], j = n / node.ne[1] % node.ne[2],
                  k = n / node.ne[1] / node.ne[2];
    packing.unpack_row(matrices_of(kernels, table).at(0, j, k), int_at(indices, i, j, k), row);
    api.type_traits(table.type)->to_float(row, floats_at(node, i, j, k), table.ne[0]);
  }
}

// FLASH_ATTN_EXT.

// A dimension of size 1 serves every index.
Rows broadcast_rows(const Tensor* tensor) {
  Rows rows = rows_of(tensor);
  if (tensor && tensor->ne[3] == 1) rows.stride[2] = 0;
  return rows;
}

Attention::Cache cache_of(const Tensor& tensor) {
  return {broadcast_rows(&tensor), int(tensor.ne[0]), ggml::row_bytes(tensor.type, tensor.ne[0]),
          tensor.type == Type::F16 ? nullptr : api.type_traits(tensor.type)->to_float};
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

Scratch scratch_for(const KernelSet& kernels, const Tensor& node, int threads) {
  switch (node.op) {
    case Op::MulMat:
    case Op::MulMatId:
      return plan_product(kernels, node, threads);
    case Op::GetRows:
      return plan_lookup(node, threads);
    case Op::FlashAttention:
      return plan_attention(kernels, node, threads);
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

Scratch plan_node(Accelerator& accelerator, const Tensor& node, int threads) {
  if (node.ne[0] * row_count(node) == 0) return {};  // ggml skips it
  const Scratch scratch = scratch_for(accelerator.kernels, node, threads);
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

void compute_node(const Accelerator& accelerator, const Tensor& node, const Team& team,
                  std::byte* scratch) {
  const KernelSet& kernels = accelerator.kernels;
  if (node.op == Op::FlashAttention) return kernels.attend(attention_of(node), team, scratch);
  if (node.op == Op::GetRows) return compute_lookup(kernels, node, team, scratch);
  compute_product(accelerator, node, team, scratch);
}

}  // namespace tenuto
