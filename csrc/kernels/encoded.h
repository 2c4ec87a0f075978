// A product's inputs in the form that an arithmetic wants. Each is a line with its factor, and then
// its blocks.
#pragma once

#include "kernels/kernels.h"
#include "kernels/vector.h"

namespace tenuto::TENUTO_ISA {

template <class Arithmetic>
struct Encoded {
  using Activations = typename Arithmetic::Activations;

  static size_t input_bytes(int64_t depth) {
    return (depth / Arithmetic::kValues * sizeof(Activations) / kCacheLine + 2) * kCacheLine;
  }

  // Of a few values, each thread makes its own copy. That costs less than waiting for each other.
  static bool is_private(int64_t depth, int64_t inputs) {
    return inputs == 1 || inputs * depth <= 4096;
  }

  static size_t bytes(int64_t depth, int64_t inputs, int threads) {
    return input_bytes(depth) * inputs * (is_private(depth, inputs) ? threads : 1);
  }

  static void encode(const Product& product, const Team& team, std::byte* memory) {
    const Encoded self(product, team, memory);
    const Team encoders = is_private(product.depth, product.input_count) ? team.alone() : team;
    const Range mine = encoders.part(product.input_count);
    for (int64_t i = mine.begin; i < mine.end; i++)
      self.factor(i) = Arithmetic::encode(product.inputs[i], product.depth, self.blocks(i));
    encoders.wait();
  }

  Encoded(const Product& product, const Team& team, std::byte* memory)
      : stride(input_bytes(product.depth)), data(memory) {
    if (is_private(product.depth, product.input_count))
      data += team.index * stride * product.input_count;
  }

  float& factor(int64_t i) const { return *reinterpret_cast<float*>(data + i * stride); }
  Activations* blocks(int64_t i) const {
    return reinterpret_cast<Activations*>(data + i * stride + kCacheLine);
  }

  size_t stride;
  std::byte* data;
};

}  // namespace tenuto::TENUTO_ISA
