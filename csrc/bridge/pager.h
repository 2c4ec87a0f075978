// For weights that stay in a mapping of their file, because they are larger than memory.
//
// Left to page faults, each thread waits for one read at a time, and the system guesses what to
// read around it: mostly experts that nobody chose. We know what a product will touch, so we ask
// for just that, all at once. When a layer's experts have been chosen, that is for all its
// products, and the later ones' weights arrive while the first is computed:
//
//   disk      [gate 3, 9, 40][up 3, 9, 40][down 3, 9, 40]
//   threads        [gate          ][up         ][down         ]
#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "bridge/ggml.h"
#include "kernels/products.h"

namespace tenuto {

// Starts to read what is not in memory of a stretch of a mapping, and does not wait for it.
void read_ahead(const void* data, size_t bytes);

class Pager {
 public:
  // Before a graph is computed, for each node: learns of the weights of a product.
  void expect(const ggml::Tensor& node);

  // Before a product.
  void fetch(const ggml::Tensor& weights, const std::vector<Products::Group>&, Team&) const;

 private:
  using Tensors = std::vector<const ggml::Tensor*>;

  std::map<std::string, Tensors> experts_of_layer_;
  std::unordered_map<const ggml::Tensor*, const Tensors*> layer_of_;
};

}  // namespace tenuto
