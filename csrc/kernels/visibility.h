// Which KV cells a few neighbouring tokens see. The mask has a column for every cell of a slice,
// other conversations' included; the attention kernel walks only this list.
#pragma once

#include "kernels/kernels.h"
#include "kernels/vector.h"

namespace tenuto::TENUTO_ISA {

constexpr float kHidden = -__builtin_inff();

inline int64_t whole_vectors(int64_t count) { return (count + kLanes - 1) / kLanes * kLanes; }

struct Visibility {
  static constexpr int kMaxTokens = 16;
  static constexpr int kCellsAhead = 2 * kLanes;  // readable past the end, for prefetching

  // Memory for all columns of a slice.
  uint16_t* seen;
  int32_t* columns;
  int32_t* cells;
  float* biases;  // [token][stride]: the mask's value, for each listed cell
  int64_t stride;

  int64_t slice = 0, first_token = 0;
  int tokens = 0;
  int64_t count = 0;  // of listed cells: whole vectors, filled up with hidden ones

  // Takes tokens from the start of `wanted` for as long as they share their cells, and lists one
  // part of those cells.
  void find(const Attention& op, int64_t in_slice, Range wanted, Part part) {
    slice = in_slice, first_token = wanted.begin;
    gather_tokens(op, wanted.end - wanted.begin);

    const auto* cell_of = op.cells.data ? as<int32_t>(op.cells.at(0, 0, slice)) : nullptr;
    int64_t visible = 0;
    for (int64_t column = 0; column < op.columns; column++) {
      columns[visible] = int32_t(column);
      visible += seen[column] && (!cell_of || cell_of[column] >= 0);
    }

    const Range mine = part.of(visible);
    const int64_t listed = mine.end - mine.begin;
    const int32_t* my_columns = columns + mine.begin;
    count = whole_vectors(listed);
    if (!listed) return;
    for (int64_t i = 0; i < listed; i++)
      cells[i] = cell_of ? cell_of[my_columns[i]] : my_columns[i];
    std::fill(cells + listed, cells + count + kCellsAhead, cells[listed - 1]);
    for (int token = 0; token < tokens; token++) list_biases(op, token, my_columns, listed);
  }

 private:
  static constexpr uint16_t kHiddenHalf = 0xFC00;

  template <class T>
  static const T* as(const std::byte* data) {
    return reinterpret_cast<const T*>(data);
  }

  const uint16_t* mask_of(const Attention& op, int token) const {
    return as<uint16_t>(op.mask.at(first_token + token, 0, slice));
  }

  // The next token of the same conversation brings one new cell: its own.
  void gather_tokens(const Attention& op, int64_t available) {
    std::fill_n(seen, op.columns, !op.mask.data);
    tokens = int(std::min<int64_t>(available, kMaxTokens));
    for (int token = 0; token < tokens && op.mask.data; token++) {
      const uint16_t* mask = mask_of(op, token);
      if (token > 0 && count_unseen(mask, op.columns) > 1) {
        tokens = token;
        return;
      }
      for (int64_t i = 0, end = op.columns; i < end; i++) seen[i] |= mask[i] != kHiddenHalf;
    }
  }

  int count_unseen(const uint16_t* mask, int64_t end) const {
    int unseen = 0;
    for (int64_t i = 0; i < end; i++) unseen += (mask[i] != kHiddenHalf) & !seen[i];
    return unseen;
  }

  void list_biases(const Attention& op, int token, const int32_t* my_columns, int64_t listed) {
    const uint16_t* mask = op.mask.data ? mask_of(op, token) : nullptr;
    uint16_t* halves = seen;  // has served its purpose
    for (int64_t i = 0; i < listed; i++) halves[i] = mask ? mask[my_columns[i]] : 0;
    std::fill(halves + listed, halves + count, kHiddenHalf);
    for (int64_t i = 0; i < count; i += kLanes)
      store(biases + token * stride + i, load_halves(halves + i));
  }
};

}  // namespace tenuto::TENUTO_ISA
