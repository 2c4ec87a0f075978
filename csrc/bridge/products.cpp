#include "bridge/products.h"

#include <utility>

#include "bridge/tensors.h"
#include "kernels/plain.h"

namespace tenuto {
namespace {

using ggml::api;
using ggml::Tensor;

// Each thread makes its own: that is quicker than waiting for one to share it.
class ProductLists {
 public:
  Product list(const Tensor& node, const Rows& matrices) {
    const Tensor &weights = *node.src[0], &in = *node.src[1];
    inputs_.clear(), groups_.clear(), columns_.clear();
    for (int64_t k = 0; k < in.ne[3]; k++)
      for (int64_t j = 0; j < in.ne[2]; j++)
        for (int64_t i = 0; i < in.ne[1]; i++) inputs_.push_back(floats_at(in, i, j, k));
    if (node.op == ggml::Op::MulMat)
      list_dense(node, matrices);
    else
      list_experts(node, matrices);
    return {weights.ne[1],           weights.ne[0],           matrices.stride[0],
            inputs_.data(),          int64_t(inputs_.size()), groups_.data(),
            int64_t(groups_.size()), columns_.data(),         int64_t(columns_.size())};
  }

 private:
  // In groups of nearly equal size.
  void add_groups(const std::byte* matrix, int64_t first, int64_t columns) {
    for (int64_t left = (columns + kGroupColumns - 1) / kGroupColumns; left > 0; left--) {
      const int64_t size = columns / left;
      groups_.push_back({matrix, first, size});
      first += size, columns -= size;
    }
  }

  // A matrix serves as many consecutive planes of the input as there are planes for each.
  void list_dense(const Tensor& node, const Rows& matrices) {
    const Tensor& weights = *node.src[0];
    const int64_t planes = node.ne[2] / weights.ne[2], outer = node.ne[3] / weights.ne[3];
    const std::byte* matrix = matrices.data;
    int64_t first = 0, count = 0;
    for (int64_t k = 0; k < node.ne[3]; k++)
      for (int64_t j = 0; j < node.ne[2]; j++) {
        if (const std::byte* next = matrices.at(0, j / planes, k / outer); next != matrix) {
          add_groups(std::exchange(matrix, next), first, count - first);
          first = count;
        }
        for (int64_t i = 0; i < node.ne[1]; i++)
          columns_.push_back({count++, floats_at(node, i, j, k)});
      }
    add_groups(matrix, first, count - first);
  }

  // A counting sort of the (slot, token) pairs by the expert that was chosen for each, if any.
  void list_experts(const Tensor& node, const Rows& matrices) {
    const Tensor &in = *node.src[1], &chosen = *node.src[2];
    const auto for_each_choice = [&](auto visit) {
      for (int64_t token = 0; token < chosen.ne[1]; token++)
        for (int64_t slot = 0; slot < chosen.ne[0]; slot++)
          if (const int32_t expert = int_at(chosen, slot, token); expert >= 0)
            visit(next_column_.at(expert), slot, token);
    };
    next_column_.assign(node.src[0]->ne[2], 0);
    for_each_choice([](int64_t& count, int64_t, int64_t) { count++; });

    int64_t total = 0;
    for (size_t expert = 0; expert < next_column_.size(); expert++) {
      const int64_t count = std::exchange(next_column_[expert], total);
      if (count) add_groups(matrices.at(0, expert, 0), total, count);
      total += count;
    }
    columns_.resize(total);
    for_each_choice([&](int64_t& next, int64_t slot, int64_t token) {
      columns_[next++] = {token * in.ne[1] + slot % in.ne[1], floats_at(node, slot, token, 0)};
    });
  }

  std::vector<const float*> inputs_;
  std::vector<Product::Group> groups_;
  std::vector<Product::Column> columns_;
  std::vector<int64_t> next_column_;  // of each expert
};

PlainFormat plain_format(const Tensor& weights) {
  const ggml::CpuTypeTraits* traits = api.cpu_type_traits(weights.type);
  const Type wanted = traits->vec_dot_type;
  return {ggml::row_bytes(wanted, weights.ne[0]),
          wanted == Type::F32 ? copy_floats<float, void> : api.cpu_type_traits(wanted)->from_float,
          traits->vec_dot};
}

size_t own_scratch_bytes(const Format& format, const Tensor& node) {
  const size_t bytes = format.own_scratch_bytes(node.src[0]->ne[0], row_count(node));
  return bytes + -bytes % kAlignment;
}

// Queries, keys and values have one input, and so have gate and up. This is what the last product
// that was planned leaves encoded.
thread_local std::pair<const Tensor*, decltype(Format::encode)> last_encoded;

void plan_encoding(Tensor& node, const Format& format) {
  node.flags &= ~ggml::kEncodedFlag;
  if (!(node.flags & ggml::kComputeFlag)) return;
  const decltype(last_encoded) wanted{node.src[1], format.encode};
  if (std::exchange(last_encoded, wanted) == wanted) node.flags |= ggml::kEncodedFlag;
}

void clear_unchosen(const Tensor& node) {
  for (int64_t token = 0; token < node.ne[2]; token++)
    for (int64_t slot = 0; slot < node.ne[1]; slot++)
      if (int_at(*node.src[2], slot, token) < 0)
        std::fill_n(floats_at(node, slot, token, 0), node.ne[0], 0.0f);
}

}  // namespace

void forget_encoded() { last_encoded = {}; }

std::optional<size_t> plan_product(Accelerator& accelerator, Tensor& node, int threads) {
  const Tensor &weights = *node.src[0], &in = *node.src[1];
  if (!has_float_rows(in) || !has_float_rows(node)) return {};
  if (const Format* format = format_of(accelerator.kernels, weights)) {
    plan_encoding(node, *format);
    const size_t bytes = format->encoded_bytes(in.ne[0], row_count(in), threads) + kAlignment;
    if (accelerator.encoded.size() < bytes) accelerator.encoded = std::vector<std::byte>(bytes);
    return own_scratch_bytes(*format, node) * threads;
  }
  const PlainFormat format = plain_format(weights);
  if (!format.dot || !format.convert) return {};
  return format.input_bytes * row_count(in);
}

void compute_product(Accelerator& accelerator, const Tensor& node, const Team& team,
                     std::byte* scratch) {
  const Tensor& weights = *node.src[0];
  thread_local ProductLists lists;
  const Product product = lists.list(node, matrices_of(accelerator.kernels, weights));
  if (node.op == ggml::Op::MulMatId && team.index == 0) clear_unchosen(node);
  if (accelerator.pager) accelerator.pager->fetch(node, product, team);
  const Format* format = format_of(accelerator.kernels, weights);
  if (!format) return multiply_plain(product, plain_format(weights), team, scratch);

  std::byte* encoded = aligned(accelerator.encoded.data());
  if (!(node.flags & ggml::kEncodedFlag)) format->encode(product, team, encoded);
  if (product.column_count == 0) return;
  format->multiply(product, team, encoded, scratch + team.index * own_scratch_bytes(*format, node));
}

}  // namespace tenuto
