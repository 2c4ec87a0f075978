// Reads the KV cache a block at a time: one head of kLanes cells, which may lie anywhere. As
// floats, a block has the first vector of every cell, then the second of every cell, and so on.
#pragma once

#include <algorithm>

#include "kernels/kernels.h"
#include "kernels/vector.h"

namespace tenuto::TENUTO_ISA {

// Prefetches the next block a few cells at a time, in between the arithmetic on this one. Asked for
// all at once, the processor would stall until most had arrived.
class Lookahead {
 public:
  // Reading a block, and each of its `users`, calls `fetch_some` once for each vector of a row.
  Lookahead(const Attention::Cache& cache, int users)
      : stride_(cache.rows.stride[0]),
        row_bytes_(cache.row_bytes),
        per_call_(1 + (kLanes - 1) / ((users + 1) * ((cache.width + kLanes - 1) / kLanes))) {}

  void aim(const std::byte* base, const int32_t* cells) {
    base_ = base, next_ = cells, end_ = cells + kLanes;
  }

  TENUTO_INLINE void fetch_some() {
    for (int i = 0; i < per_call_ && next_ < end_; i++) {
      const std::byte* row = base_ + *next_++ * stride_;
      for (size_t byte = 0; byte < row_bytes_; byte += kCacheLine)
        __builtin_prefetch(row + byte, 0, 2);
    }
  }

 private:
  const size_t stride_, row_bytes_;
  const int per_call_;
  const std::byte* base_ = nullptr;
  const int32_t *next_ = nullptr, *end_ = nullptr;
};

// Any type and width, in stretches that are whole blocks of every quantized type.
inline void read_any_row(const Attention::Cache& cache, const std::byte* row, float* to) {
  constexpr int kStretch = 256;
  for (int done = 0; done < cache.width; done += kStretch) {
    const int count = std::min(kStretch, cache.width - done);
    const std::byte* from = row + done * cache.row_bytes / cache.width;
    float floats[kStretch + kLanes];
    uint16_t halves[kStretch + kLanes];
    if (cache.to_floats) {
      cache.to_floats(from, floats, count);
      store(floats + count, Floats{});
    } else {
      std::memcpy(halves, from, 2 * count);
      std::fill_n(halves + count, kLanes, 0);
    }
    for (int i = 0; i < count; i += kLanes)
      store(to + (done + i) * kLanes,
            cache.to_floats ? load<Floats>(floats + i) : load_halves(halves + i));
  }
}

// Returns the largest magnitudes, if Measure.
template <bool Measure>
TENUTO_INLINE inline Ints read_block(const Attention::Cache& cache, const std::byte* base,
                                     const int32_t* cells, float* block, Lookahead& lookahead) {
  const size_t stride = cache.rows.stride[0];
  const int width = cache.width;
  const bool direct = !cache.to_floats && width % kLanes == 0;
  for (int lane = 0; lane < kLanes && !direct; lane++)
    read_any_row(cache, base + cells[lane] * stride, block + lane * kLanes);

  size_t offsets[kLanes];
  for (int lane = 0; lane < kLanes; lane++) offsets[lane] = cells[lane] * stride;
  Ints largest{};
  for (int i = 0; i < width; i += kLanes, block += kLanes * kLanes) {
    lookahead.fetch_some();
    TENUTO_UNROLL
    for (int lane = 0; lane < kLanes; lane++) {
      float* slot = block + lane * kLanes;
      if (direct) store(slot, load_halves(base + 2 * i + offsets[lane]));
      if (Measure) largest = max(largest, magnitude(load<Floats>(slot)));
    }
  }
  return largest;
}

}  // namespace tenuto::TENUTO_ISA
