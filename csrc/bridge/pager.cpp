#include "bridge/pager.h"

#include <algorithm>
#include <string_view>

#if __has_include(<sys/mman.h>)
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "bridge/tensors.h"

namespace tenuto {
namespace {

using ggml::Tensor;

bool is_mapped(const Tensor& tensor) {
  return tensor.buffer && tensor.buffer->usage == ggml::kWeightsUsage && !is_packed(tensor);
}

// The "blk.7" of "blk.7.ffn_up_exps.weight".
std::string layer_name(std::string_view tensor) {
  return std::string(tensor.substr(0, tensor.find('.', tensor.find('.') + 1)));
}

}  // namespace

void read_ahead([[maybe_unused]] const void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_WILLNEED
  // Linux cuts a longer one to the disk's largest request, and says nothing.
  constexpr uintptr_t kRequestBytes = 1 << 20;
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t end = uintptr_t(data) + bytes;
  for (uintptr_t at = uintptr_t(data) / page * page; at < end; at += kRequestBytes)
    madvise(reinterpret_cast<void*>(at), std::min(kRequestBytes, end - at), MADV_WILLNEED);
#endif
}

void Pager::expect(const Tensor& node) {
  const Tensor* weights = node.src[0];
  // A view lives only as long as its graph.
  if (node.op != ggml::Op::MulMatId || weights->view_src || !is_mapped(*weights)) return;
  if (layer_of_.count(weights)) return;
  Tensors& layer = experts_of_layer_[layer_name(weights->name)];
  layer.push_back(weights);
  layer_of_[weights] = &layer;
}

void Pager::fetch(const Tensor& weights, const std::vector<Products::Group>& groups,
                  Team& team) const {
  if (!is_mapped(weights)) return;
  const auto known = layer_of_.find(&weights);
  if (known != layer_of_.end() && known->second->front() != &weights) return;  // asked for already
  const Tensors alone{&weights}, &tensors = known == layer_of_.end() ? alone : *known->second;
  team.each_part(team.size(), [&](Part part) {
    for (const Tensor* tensor : tensors)
      for (const auto& [matrix, columns] : groups) {
        if (matrix[0] >= tensor->ne[2]) continue;
        const Range rows = part.of(tensor->ne[1]);
        read_ahead(rows_of(tensor).at(rows.begin, matrix[0], matrix[1]),
                   rows.size() * tensor->nb[1]);
      }
  });
}

}  // namespace tenuto
