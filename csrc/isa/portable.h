// Any processor, through the compiler's own vectors. kernels/vector.h says what each function does.
// There are no matrix products here: ggml's own dot products are faster than emulating ours.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace tenuto::portable {

constexpr bool kFusesProducts = false;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

inline Ints nearest(Floats x) {
  Ints rounded;
  for (int lane = 0; lane < 4; lane++) rounded[lane] = int32_t(std::lrintf(x[lane]));
  return rounded;
}

inline Floats load_halves(const void* from) {
  uint16_t halves[4];
  std::memcpy(halves, from, sizeof halves);
  const Ints bits{halves[0], halves[1], halves[2], halves[3]};
  const Ints magnitude = (bits & 0x7FFF) << 13;
  const Ints finite =
      Ints(Floats(magnitude) * 0x1p112f);  // moves the exponent's bias from 15 to 127
  const Ints infinite_or_nan = (magnitude >= (0x7C00 << 13)) & 0x7F800000;
  return Floats(finite | infinite_or_nan | ((bits > 0x7FFF) & INT32_MIN));
}

inline Ints load_bytes(const void* from) {
  const auto* bytes = static_cast<const int8_t*>(from);
  return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
}

inline int32_t largest_lane(Ints x) { return std::max({x[0], x[1], x[2], x[3]}); }
inline int32_t sum_of_lanes(Ints x) { return int32_t(int64_t{x[0]} + x[1] + x[2] + x[3]); }

inline Floats sum_each(const Floats (&x)[4]) {
  Floats sums;
  for (int i = 0; i < 4; i++) sums[i] = (x[i][0] + x[i][1]) + (x[i][2] + x[i][3]);
  return sums;
}

}  // namespace tenuto::portable
