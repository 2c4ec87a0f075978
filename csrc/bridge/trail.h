// A record of what some steps fed into one sequence's recurrent state. With it, a copy of the state
// from before those steps can be brought forward to any of their tokens, without the weights:
//
//   copy ... token, guess, guess, wrong guess, guess ... the state in the cache
//        \__ replay __________/
//
// The nodes that computed the state run again on fewer tokens, so the bits are the same.
#pragma once

#include <cstddef>
#include <vector>

#include "bridge/ggml.h"
#include "kernels/scratch.h"

namespace tenuto {

struct Accelerator;

class Trail {
 public:
  void clear() { steps_.clear(), values_.clear(); }

  // For a graph of that one sequence, and then for each of its nodes before it is computed.
  void begin_step() { steps_.emplace_back(); }
  void note(const ggml::Tensor& node);

  // `state` is what libllama writes for the recurrent part of a sequence. Takes it past the first
  // `tokens`, of which the last is at `position`. Throws if the record does not fit the state.
  void replay(Accelerator&, std::byte* state, size_t size, int64_t tokens, int32_t position);

 private:
  struct Kept {  // a tensor whose values are in `values_`
    ggml::Tensor tensor;
    size_t start;
  };
  struct Window {  // a convolution remembers the last `width` inputs of each channel
    Kept inputs;
    int64_t width;
    size_t layer, offset;  // in that layer's row of the state
  };
  struct Scan {  // a delta net, or Mamba's scan
    ggml::Tensor node;
    std::vector<Kept> sources;
  };
  struct Step {
    int64_t tokens = 0;
    size_t layers = 0;  // with windows
    const ggml::Tensor* last_cache = nullptr;
    std::vector<Window> windows;
    std::vector<Scan> scans;
  };
  struct Row {
    std::byte* data;
    size_t size;
  };

  Kept keep(const ggml::Tensor&);
  void slide(const Window&, int64_t tokens, Row) const;
  void scan(Accelerator&, const Scan&, int64_t tokens, Row);

  std::vector<Step> steps_;
  std::vector<float> values_;
  Scratch result_;
};

}  // namespace tenuto
