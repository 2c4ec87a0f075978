// AVX2 with VNNI's dot products. kernels/vector.h says what each function does.
#pragma once

#include <cstring>

#include "isa/avx2.h"

#define TENUTO_DOT_PRODUCTS

namespace tenuto::TENUTO_ISA {

constexpr bool kSignedCodes = false;

inline Ints add_dot(Ints sums, Ints codes, const int8_t* words, int i) {
  int32_t word;
  std::memcpy(&word, words + 4 * i, sizeof word);
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(codes), _mm256_set1_epi32(word)));
}

}  // namespace tenuto::TENUTO_ISA
