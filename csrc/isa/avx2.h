// AVX2 with FMA and F16C. kernels/vector.h says what each function does.
#pragma once

#include <immintrin.h>

#include <cstdint>

#define TENUTO_BYTE_PRODUCTS

namespace tenuto::avx2 {

constexpr int kRegisters = 16;

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Ints nearest(Floats x) { return Ints(_mm256_cvtps_epi32(x)); }

inline Floats load_halves(const void* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}

inline __m128i lower(Ints x) { return _mm256_castsi256_si128(__m256i(x)); }
inline __m128i upper(Ints x) { return _mm256_extracti128_si256(__m256i(x), 1); }

inline void store_bytes(int8_t* to, Ints x) {
  const __m128i words = _mm_packs_epi32(lower(x), upper(x));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packs_epi16(words, words));
}

inline int32_t largest_lane(Ints x) {
  __m128i rest = _mm_max_epi32(lower(x), upper(x));
  rest = _mm_max_epi32(rest, _mm_shuffle_epi32(rest, 0x4E));
  return _mm_cvtsi128_si32(_mm_max_epi32(rest, _mm_shuffle_epi32(rest, 0xB1)));
}

inline int32_t sum_of_lanes(Ints x) {
  __m128i rest = _mm_add_epi32(lower(x), upper(x));
  rest = _mm_add_epi32(rest, _mm_shuffle_epi32(rest, 0x4E));
  return _mm_cvtsi128_si32(_mm_add_epi32(rest, _mm_shuffle_epi32(rest, 0xB1)));
}

inline Floats sum_each(const Floats (&x)[8]) {
  const __m256 a = _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));
  const __m256 b = _mm256_hadd_ps(_mm256_hadd_ps(x[4], x[5]), _mm256_hadd_ps(x[6], x[7]));
  return _mm256_permute2f128_ps(a, b, 0x20) + _mm256_permute2f128_ps(a, b, 0x31);
}

inline Ints add_byte_products(Ints pairs, Ints unsigned_bytes, Ints signed_bytes) {
  __m256i sum = _mm256_add_epi16(
      __m256i(pairs), _mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
  asm("" : "+x"(sum));  // or GCC gathers all products first, and runs out of registers
  return Ints(sum);
}

inline Ints dot_pairs(Ints a, Ints b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }

}  // namespace tenuto::avx2
