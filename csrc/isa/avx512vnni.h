// AVX-512 with VNNI's dot products. kernels/vector.h says what each function does.
#pragma once

#include <cstring>

#include "isa/avx512.h"

#define TENUTO_DOT_PRODUCTS

namespace tenuto::TENUTO_ISA {

constexpr bool kSignedCodes = false;

inline Ints add_dot(Ints sums, Ints codes, const int8_t* words, int i) {
  int32_t word;
  std::memcpy(&word, words + 4 * i, sizeof word);
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), _mm512_set1_epi32(word)));
}

}  // namespace tenuto::TENUTO_ISA
