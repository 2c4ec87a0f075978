// AVX-512 and VNNI on a processor with AVX2: SIMDe, and what its version 0.7.4 lacks.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE  // or each kernel grows enormous
#include <simde/x86/avx512.h>

#include <algorithm>
#include <cstdint>

#if !defined SIMDE_X86_FMA_NATIVE || !SIMDE_NATURAL_VECTOR_SIZE_LE(256)
#error "SIMDe would round a multiply-add twice, and kernels/rounded_sums.h needs it rounded once."
#endif

namespace emulated {

using I8 = int8_t __attribute__((vector_size(16)));
using U16 = uint16_t __attribute__((vector_size(32)));
using I32 = int32_t __attribute__((vector_size(64)));

[[gnu::noinline]] inline __m512 cvtph_ps(__m256i halves) {
  __m512 floats;
  for (int i = 0; i < 16; i++) floats[i] = _cvtsh_ss(U16(halves)[i]);
  return floats;
}

[[gnu::noinline]] inline __m512i cvtps_epi32(__m512 x) {
  I32 rounded;
  for (int i = 0; i < 16; i++) rounded[i] = _mm_cvtss_si32(_mm_set_ss(x[i]));
  return __m512i(rounded);
}

inline int32_t reduce_add(__m512i x) {
  uint32_t sum = 0;
  for (int i = 0; i < 16; i++) sum += I32(x)[i];
  return int32_t(sum);
}

inline int32_t reduce_max(__m512i x) {
  int32_t largest = INT32_MIN;
  for (int i = 0; i < 16; i++) largest = std::max(largest, int32_t(I32(x)[i]));
  return largest;
}

inline __m512 shuffle_f32x4(__m512 a, __m512 b, int choices) {
  __m512 chosen;
  for (int i = 0; i < 16; i++) chosen[i] = (i < 8 ? a : b)[(choices >> i / 4 * 2 & 3) * 4 + i % 4];
  return chosen;
}

}  // namespace emulated

#define CONVERT_LANES(x, From, To) __builtin_convertvector(emulated::From(x), emulated::To)

#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm512_cvtepi32_epi16(x) __m256i(CONVERT_LANES(x, I32, U16))
#define _mm512_cvtepi32_epi8(x) __m128i(CONVERT_LANES(x, I32, I8))
#define _mm512_cvtepi8_epi32(x) __m512i(CONVERT_LANES(x, I8, I32))
#define _mm512_cvtepu16_epi32(x) __m512i(CONVERT_LANES(x, U16, I32))
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_cvtps_epi32 emulated::cvtps_epi32
#define _mm512_reduce_add_epi32 emulated::reduce_add
#define _mm512_reduce_max_epi32 emulated::reduce_max
#undef _mm512_shuffle_f32x4
#define _mm512_shuffle_f32x4 emulated::shuffle_f32x4
#undef _mm512_madd_epi16  // its alias has the wrong parameters
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// Ours are all empty hints to the optimizer, and some ask for a register of 512 bits.
#define asm(...)
