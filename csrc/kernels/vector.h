// The vector type that the kernels are written over.
//
// An instruction set's header gives `Floats` and `Ints` of 32-bit lanes, with C's operators, and:
//
//   fma(a, b, c)      a * b + c, rounded only once if kFusesProducts
//   nearest(x)        rounds to the nearest integer
//   load_halves(p)    reads F16 values
//   load_bytes(p)     reads signed bytes
//   largest_lane(x)   the largest of the lanes
//   sum_of_lanes(x)
//   sum_each(x)       lane i is the sum of x[i]'s lanes, added in the same order for every i
//
// With TENUTO_PRODUCTS, it also gives what matrix products need:
//
//   kRegisters                       how many vectors the processor holds
//   load_shorts(p)                   reads an unsigned 16-bit integer for each lane
//   store_shorts(p, x)               writes each lane's low 16 bits
//   store_bytes(p, x)                writes each lane, which must fit, as a signed byte
//   look_up(table, x)                for each byte of x, that entry of a table of 16 bytes
//   transpose_words(rows, at, four)  lane i of four[j] is word j from rows[i] + at
//
// and one way to multiply bytes. With TENUTO_DOT_PRODUCTS:
//
//   add_dot(sums, codes, p, i)       in each lane, adds the four codes times the signed bytes of
//                                    word i < 4 at p. The codes are signed if kSignedCodes.
//
// With TENUTO_MATRIX_PRODUCTS as well, `Squares` does that for two columns at once. With neither:
//
//   add_byte_products(pairs, u, s)   in each lane, adds u0 s0 + u1 s1 to the low 16 bits of `pairs`
//                                    and u2 s2 + u3 s3 to the high 16. Each must fit by itself, and
//                                    the sums wrap around.
//   dot_pairs(a, b)                  in each lane, a.low * b.low + a.high * b.high
#pragma once

#include TENUTO_ISA_HEADER

#include <cstddef>
#include <cstdint>
#include <cstring>

#define TENUTO_INLINE __attribute__((always_inline))
#define TENUTO_UNROLL _Pragma("GCC unroll 16")

namespace tenuto::TENUTO_ISA {

constexpr int kLanes = sizeof(Floats) / sizeof(float);
constexpr int kCacheLine = 64;

using Words = uint32_t __attribute__((vector_size(sizeof(Ints))));

template <class T>
inline T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
inline void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// The same value, but the compiler no longer knows it. That stops it from keeping, in registers
// that it does not have, what is quicker to load again.
template <class T>
inline T forgotten(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

// The same value, which the compiler can now only have in an ordinary register.
inline uint32_t unvectorized(uint32_t value) {
  asm("" : "+r"(value));
  return value;
}

// The same value, computed here and now. GCC would gather all terms first, and run out of
// registers.
template <class Vector>
inline Vector computed(Vector value) {
#ifdef __x86_64__
  asm("" : "+v"(value));
#endif
  return value;
}

// The first `count` lanes, or all.
inline void store_first(float* to, Floats x, int64_t count) {
  if (count >= kLanes) return store(to, x);
  for (int lane = 0; lane < count; lane++) to[lane] = x[lane];
}

inline Floats splat(float x) { return x - Floats{}; }  // unlike x + 0, x - 0 costs nothing
inline Ints splat(int32_t x) { return x - Ints{}; }
inline Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

template <class Vector>
inline Vector max(Vector a, Vector b) {
  return a > b ? a : b;
}

// Exchanges each lane with the one whose number differs in the bit `distance`.
template <int distance>
inline Floats swap_lanes(Floats x) {
  Floats swapped;
  TENUTO_UNROLL
  for (int lane = 0; lane < kLanes; lane++) swapped[lane] = x[lane ^ distance];
  return swapped;
}

// |x| as its bits. Compared as integers they keep their order, and NaN is the largest of all.
inline Ints magnitude(Floats x) { return Ints(x) & INT32_MAX; }

inline float largest_magnitude(Ints magnitudes) {
  const int32_t bits = largest_lane(magnitudes);
  return load<float>(&bits);
}

// e^x for x <= 0, to about 2e-7, and exactly 0 below -80.
inline Floats exp_negative(Floats x) {
  const Ints vanishes = x < -80.0f;
  x = vanishes ? Floats{} : x;
  const Ints exponent = nearest(x * 1.44269504f);
  const Floats rest = fma(to_floats(exponent), splat(-0.69314718f), x);
  Floats series = splat(1.0f / 720);
  for (float factor : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = fma(series, rest, splat(factor));
  return vanishes ? Floats{} : series * Floats(Words(exponent + 127) << 23);
}

inline Floats tanh(Floats x) {
  const Floats decay = exp_negative(Floats(magnitude(x)) * -2.0f);
  return Floats(Ints((1.0f - decay) / (1.0f + decay)) | (Ints(x) & INT32_MIN));
}

}  // namespace tenuto::TENUTO_ISA
