// 64-bit Arm with 8-bit matrix products. kernels/vector.h says what each function does.
#pragma once

#include "isa/neon.h"

#define TENUTO_MATRIX_PRODUCTS

namespace tenuto::TENUTO_ISA {

// One instruction multiplies 8 values of two columns by those of two rows:
//
//   upper   [ column 0: row 0, row 1 | column 1: row 0, row 1 ]
//   lower   [ column 0: row 2, row 3 | column 1: row 2, row 3 ]
struct Squares {
  int32x4_t upper{}, lower{};

  // Two words of codes in each lane, times the 8 bytes of each column.
  void add(Ints first, Ints second, const int8_t* column_0, const int8_t* column_1) {
    const int8x16_t columns = vcombine_s8(vld1_s8(column_0), vld1_s8(column_1));
    upper = vmmlaq_s32(upper, columns, int8x16_t(vzip1q_s32(first, second)));
    lower = vmmlaq_s32(lower, columns, int8x16_t(vzip2q_s32(first, second)));
  }

  Ints of_column(int column) const {
    const int64x2_t a = int64x2_t(upper), b = int64x2_t(lower);
    return Ints(column ? vzip2q_s64(a, b) : vzip1q_s64(a, b));
  }
};

}  // namespace tenuto::TENUTO_ISA
