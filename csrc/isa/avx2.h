// AVX2 with FMA and F16C. kernels/vector.h says what each function does.
#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

#define TENUTO_PRODUCTS

namespace tenuto::TENUTO_ISA {

constexpr int kRegisters = 16;
constexpr bool kFusesProducts = true;

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Ints nearest(Floats x) { return Ints(_mm256_cvtps_epi32(x)); }

inline __m128i load_16(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
inline Floats load_halves(const void* from) { return _mm256_cvtph_ps(load_16(from)); }
inline Ints load_shorts(const void* from) { return Ints(_mm256_cvtepu16_epi32(load_16(from))); }

inline Ints load_bytes(const void* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
}

inline __m128i lower(Ints x) { return _mm256_castsi256_si128(__m256i(x)); }
inline __m128i upper(Ints x) { return _mm256_extracti128_si256(__m256i(x), 1); }

inline void store_shorts(void* to, Ints x) {
  x &= 0xFFFF;
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm_packus_epi32(lower(x), upper(x)));
}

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

inline Ints look_up(const void* table, Ints x) {
  return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16(table)), __m256i(x)));
}

inline void transpose_words(const std::byte* const* rows, size_t at, Ints (&four)[4]) {
  __m256i x[4];
  for (int i = 0; i < 4; i++)
    x[i] = _mm256_set_m128i(load_16(rows[i + 4] + at), load_16(rows[i] + at));
  const __m256i low[] = {_mm256_unpacklo_epi32(x[0], x[1]), _mm256_unpacklo_epi32(x[2], x[3])};
  const __m256i high[] = {_mm256_unpackhi_epi32(x[0], x[1]), _mm256_unpackhi_epi32(x[2], x[3])};
  four[0] = Ints(_mm256_unpacklo_epi64(low[0], low[1]));
  four[1] = Ints(_mm256_unpackhi_epi64(low[0], low[1]));
  four[2] = Ints(_mm256_unpacklo_epi64(high[0], high[1]));
  four[3] = Ints(_mm256_unpackhi_epi64(high[0], high[1]));
}

inline Ints add_byte_products(Ints pairs, Ints unsigned_bytes, Ints signed_bytes) {
  __m256i sum = _mm256_add_epi16(
      __m256i(pairs), _mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
  asm("" : "+x"(sum));  // or GCC gathers all products first, and runs out of registers
  return Ints(sum);
}

inline Ints dot_pairs(Ints a, Ints b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }

}  // namespace tenuto::TENUTO_ISA
