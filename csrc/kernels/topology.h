// The NUMA nodes that a model is spread over. Threads and the rows of every matrix are divided
// among them in the same proportions, so that a thread mostly reads its own node's memory:
//
//   rows      [ node 0           | node 1           ]
//   threads   [ 0   | 1   | 2    | 3   | 4   | 5    ]
#pragma once

#include <cstddef>
#include <vector>

#include "kernels/range.h"

namespace tenuto {

class Topology {
 public:
  struct Node {
    int number;  // the system's
    std::vector<int> cpus;
  };

  // With fewer than two nodes, nothing is divided or placed.
  explicit Topology(std::vector<Node> nodes = {});

  int size() const { return nodes_.empty() ? 1 : int(nodes_.size()); }

  // A node's part of `count` things, in proportion to its processors. Parts begin at whole `unit`s.
  Range part(int node, int64_t count, int64_t unit = 1) const;
  int owner(int64_t thing, int64_t count, int64_t unit = 1) const;

  // Asks that the pages, once they are touched, lie on the node. The system may refuse.
  void place(int node, std::byte* memory, size_t bytes) const;

  // While it lives, the thread that made it runs on one node.
  class Visit {
   public:
    Visit(const Topology&, int node);
    ~Visit();
    Visit(const Visit&) = delete;

   private:
    std::vector<int> former_cpus_;
  };

 private:
  std::vector<Node> nodes_;
  std::vector<int64_t> cpus_before_{0};  // each node, and last the total
};

}  // namespace tenuto
