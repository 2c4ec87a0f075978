// AVX-512 (F, BW, DQ and VL). kernels/vector.h says what each function does.
#pragma once

// GCC 12 warns of the deliberately undefined operands inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>

#define TENUTO_BYTE_PRODUCTS

namespace tenuto::avx512 {

constexpr int kRegisters = 32;

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Ints nearest(Floats x) { return Ints(_mm512_cvtps_epi32(x)); }

inline Floats load_halves(const void* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(from)));
}

inline void store_bytes(int8_t* to, Ints x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8(__m512i(x)));
}

inline int32_t largest_lane(Ints x) { return _mm512_reduce_max_epi32(__m512i(x)); }
inline int32_t sum_of_lanes(Ints x) { return _mm512_reduce_add_epi32(__m512i(x)); }

inline Floats sum_each(const Floats (&x)[16]) {
  Floats twos[8], fours[4], eights[2];
  for (int i = 0; i < 8; i++)
    twos[i] =
        _mm512_unpacklo_ps(x[2 * i], x[2 * i + 1]) + _mm512_unpackhi_ps(x[2 * i], x[2 * i + 1]);
  for (int i = 0; i < 4; i++)
    fours[i] = _mm512_shuffle_ps(twos[2 * i], twos[2 * i + 1], 0x44) +
               _mm512_shuffle_ps(twos[2 * i], twos[2 * i + 1], 0xEE);
  const auto fold = [](Floats a, Floats b) {
    return _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xDD);
  };
  for (int i = 0; i < 2; i++) eights[i] = fold(fours[2 * i], fours[2 * i + 1]);
  return fold(eights[0], eights[1]);
}

inline Ints add_byte_products(Ints pairs, Ints unsigned_bytes, Ints signed_bytes) {
  __m512i sum = _mm512_add_epi16(
      __m512i(pairs), _mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes)));
  asm("" : "+v"(sum));  // or GCC gathers all products first, and runs out of registers
  return Ints(sum);
}

inline Ints dot_pairs(Ints a, Ints b) { return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))); }

}  // namespace tenuto::avx512
