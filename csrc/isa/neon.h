// 64-bit Arm with dot products. kernels/vector.h says what each function does.
#pragma once

#include <arm_neon.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#define TENUTO_PRODUCTS
#define TENUTO_DOT_PRODUCTS

namespace tenuto::TENUTO_ISA {

constexpr int kRegisters = 32;
constexpr bool kFusesProducts = true;
constexpr bool kSignedCodes = true;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Ints nearest(Floats x) { return vcvtnq_s32_f32(x); }

inline uint8x8_t load_8(const void* from) { return vld1_u8(static_cast<const uint8_t*>(from)); }
inline uint8x16_t load_16(const void* from) { return vld1q_u8(static_cast<const uint8_t*>(from)); }
inline Floats load_halves(const void* from) { return vcvt_f32_f16(float16x4_t(load_8(from))); }
inline Ints load_shorts(const void* from) { return Ints(vmovl_u16(uint16x4_t(load_8(from)))); }

inline Ints load_bytes(const void* from) {
  int32_t word;
  std::memcpy(&word, from, sizeof word);
  return vmovl_s16(vget_low_s16(vmovl_s8(int8x8_t(vdup_n_s32(word)))));
}

inline void store_shorts(void* to, Ints x) {
  vst1_u8(static_cast<uint8_t*>(to), uint8x8_t(vmovn_s32(x)));
}

inline void store_bytes(int8_t* to, Ints x) {
  const int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(x), vmovn_s32(x)));
  std::memcpy(to, &bytes, 4);
}

inline int32_t largest_lane(Ints x) { return vmaxvq_s32(x); }
inline int32_t sum_of_lanes(Ints x) { return vaddvq_s32(x); }

inline Floats sum_each(const Floats (&x)[4]) {
  return vpaddq_f32(vpaddq_f32(x[0], x[1]), vpaddq_f32(x[2], x[3]));
}

inline Ints look_up(const void* table, Ints x) {
  return Ints(vqtbl1q_u8(load_16(table), uint8x16_t(x)));
}

inline void transpose_words(const std::byte* const* rows, size_t at, Ints (&four)[4]) {
  int32x4_t x[4];
  for (int i = 0; i < 4; i++) x[i] = int32x4_t(load_16(rows[i] + at));
  const int32x4x2_t even = vzipq_s32(x[0], x[2]), odd = vzipq_s32(x[1], x[3]);
  for (int i = 0; i < 2; i++) {
    four[2 * i] = vzip1q_s32(even.val[i], odd.val[i]);
    four[2 * i + 1] = vzip2q_s32(even.val[i], odd.val[i]);
  }
}

inline Ints add_dot(Ints sums, Ints codes, const int8_t* words, int i) {
  const int8x16_t left = int8x16_t(codes), right = vld1q_s8(words);
  switch (i) {  // the instruction wants a literal
    case 0:
      return vdotq_laneq_s32(sums, left, right, 0);
    case 1:
      return vdotq_laneq_s32(sums, left, right, 1);
    case 2:
      return vdotq_laneq_s32(sums, left, right, 2);
    default:
      return vdotq_laneq_s32(sums, left, right, 3);
  }
}

}  // namespace tenuto::TENUTO_ISA
