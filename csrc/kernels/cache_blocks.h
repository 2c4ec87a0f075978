// Reads the KV cache a block at a time: one head of kLanes cells, which may lie anywhere. As
// floats, a block has the first vector of every cell, then the second of every cell, and so on.
#pragma once

#include <algorithm>

#include "kernels/kernels.h"
#include "kernels/vector.h"

namespace tenuto::TENUTO_ISA {

// Prefetches the next kLanes cells, all heads of each as they lie in memory, a little at a time in
// between the arithmetic. Asked for all at once, the processor would stall until most had arrived.
class Lookahead {
 public:
  // Reading a block, and each of its `users`, calls `fetch_some` once for each vector of a row.
  Lookahead(const Attention::Cache& cache, const std::byte* first_head, int64_t heads, int users)
      : base_(first_head),
        stride_(cache.rows.stride[0]),
        cell_bytes_(cache.row_bytes * (cache.rows.stride[1] == cache.row_bytes ? heads : 1)) {
    const int64_t calls = heads * (users + 1) * ((cache.width + kLanes - 1) / kLanes);
    per_call_ = (kLanes * ((cell_bytes_ + kPiece - 1) / kPiece) + calls - 1) / calls;
  }

  void aim(const int32_t* cells) { next_ = cells, last_ = cells + kLanes, at_ = end_ = nullptr; }

  TENUTO_INLINE void fetch_some() {
    for (int64_t left = per_call_; left > 0; left--, at_ += kPiece) {
      if (at_ >= end_) {
        if (next_ == last_) return;
        at_ = base_ + *next_++ * stride_, end_ = at_ + cell_bytes_;
      }
      __builtin_prefetch(at_, 0, 2);
      __builtin_prefetch(at_ + kCacheLine, 0, 2);
    }
  }

 private:
  static constexpr int kPiece = 2 * kCacheLine;

  const std::byte* const base_;
  const size_t stride_, cell_bytes_;
  int64_t per_call_;
  const int32_t *next_ = nullptr, *last_ = nullptr;
  const std::byte *at_ = nullptr, *end_ = nullptr;
};

// Any type and width, in stretches that are whole blocks of every quantized type.
inline void read_any_row(const Attention::Cache& cache, const std::byte* row, float* to) {
  constexpr int kStretch = 256;
  for (int done = 0; done < cache.width; done += kStretch) {
    const int count = std::min(kStretch, cache.width - done);
    const std::byte* from = row + done * cache.row_bytes / cache.width;
    float floats[kStretch + kLanes];
    uint16_t halves[kStretch + kLanes];
    if (cache.type != Type::F16) {
      cache.to_floats(from, floats, count);
      store(floats + count, Floats{});
    } else {
      std::memcpy(halves, from, 2 * count);
      std::fill_n(halves + count, kLanes, 0);
    }
    for (int i = 0; i < count; i += kLanes)
      store(to + (done + i) * kLanes,
            cache.type != Type::F16 ? load<Floats>(floats + i) : load_halves(halves + i));
  }
}

inline void read_q8_0_row(const std::byte* row, int width, float* to) {
  constexpr int kValues = 32, kBytes = 2 + kValues;
  for (int done = 0; done < width; done += kValues, row += kBytes) {
    const Floats scale = splat(load_halves(row)[0]);
    for (int i = 0; i < kValues; i += kLanes)
      store(to + (done + i) * kLanes, to_floats(load_bytes(row + 2 + i)) * scale);
  }
}

// Returns the largest magnitude, if Measure.
template <bool Measure>
TENUTO_INLINE inline float read_block(const Attention::Cache& cache, const std::byte* base,
                                      const int32_t* cells, float* block, Lookahead& lookahead) {
  const size_t stride = cache.rows.stride[0];
  const int width = cache.width;
  const bool direct = cache.type == Type::F16 && width % kLanes == 0;
  for (int lane = 0; lane < kLanes && !direct; lane++) {
    if (cache.type == Type::Q8_0)
      read_q8_0_row(base + cells[lane] * stride, width, block + lane * kLanes);
    else
      read_any_row(cache, base + cells[lane] * stride, block + lane * kLanes);
  }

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
  return Measure ? largest_magnitude(largest) : 0;
}

}  // namespace tenuto::TENUTO_ISA
