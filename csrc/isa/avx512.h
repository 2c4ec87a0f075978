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

#include <cstddef>
#include <cstdint>

#define TENUTO_PRODUCTS

namespace tenuto::TENUTO_ISA {

constexpr int kRegisters = 32;
constexpr bool kFusesProducts = true;

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Ints nearest(Floats x) { return Ints(_mm512_cvtps_epi32(x)); }

inline __m128i load_16(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
inline __m256i load_32(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }
inline Floats load_halves(const void* from) { return _mm512_cvtph_ps(load_32(from)); }
inline Ints load_shorts(const void* from) { return Ints(_mm512_cvtepu16_epi32(load_32(from))); }
inline Ints load_bytes(const void* from) { return Ints(_mm512_cvtepi8_epi32(load_16(from))); }

inline void store_shorts(void* to, Ints x) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_cvtepi32_epi16(__m512i(x)));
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

inline Ints look_up(const void* table, Ints x) {
  return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_16(table)), __m512i(x)));
}

inline void transpose_words(const std::byte* const* rows, size_t at, Ints (&four)[4]) {
  __m512i x[4];
  for (int i = 0; i < 4; i++) {
    x[i] = _mm512_inserti32x4(_mm512_castsi128_si512(load_16(rows[i] + at)),
                              load_16(rows[i + 4] + at), 1);
    x[i] = _mm512_inserti32x4(x[i], load_16(rows[i + 8] + at), 2);
    x[i] = _mm512_inserti32x4(x[i], load_16(rows[i + 12] + at), 3);
  }
  const __m512i low[] = {_mm512_unpacklo_epi32(x[0], x[1]), _mm512_unpacklo_epi32(x[2], x[3])};
  const __m512i high[] = {_mm512_unpackhi_epi32(x[0], x[1]), _mm512_unpackhi_epi32(x[2], x[3])};
  four[0] = Ints(_mm512_unpacklo_epi64(low[0], low[1]));
  four[1] = Ints(_mm512_unpackhi_epi64(low[0], low[1]));
  four[2] = Ints(_mm512_unpacklo_epi64(high[0], high[1]));
  four[3] = Ints(_mm512_unpackhi_epi64(high[0], high[1]));
}

inline Ints add_byte_products(Ints pairs, Ints unsigned_bytes, Ints signed_bytes) {
  __m512i sum = _mm512_add_epi16(
      __m512i(pairs), _mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes)));
  asm("" : "+v"(sum));  // or GCC gathers all products first, and runs out of registers
  return Ints(sum);
}

inline Ints dot_pairs(Ints a, Ints b) { return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))); }

}  // namespace tenuto::TENUTO_ISA
