// Packs a matrix, as layout.h draws it. This is quick enough to do for every product, where the
// weights have to stay as the file has them.
#pragma once

#include <algorithm>
#include <type_traits>

#include "kernels/formats.h"

namespace tenuto::TENUTO_ISA {

using PanelRows = const std::byte* [kLanes];

template <class Rule>
TENUTO_INLINE inline void pack_block(const PanelRows& rows, size_t at, std::byte* to) {
  constexpr Layout kLayout = Rule::kLayout;
  Ints four[4];
  for (int i = 0; i < kLayout.words; i += 4) {
    const int first = std::min(i, kLayout.words - 4);  // the last four may overlap those before
    transpose_words(rows, at + kLayout.first_word() + 4 * first, four);
    for (int j = 0; j < 4; j++) store(to + (first + j) * sizeof(Ints), four[j]);
  }

  to += kLayout.words * sizeof(Ints), at += kLayout.first_field();
  constexpr int kBytes = kLayout.field_bytes;
  if constexpr (kBytes == 2 && kLayout.fields % 8 == 0) {
    for (int i = 0; i < kLayout.fields; i += 8) {
      transpose_words(rows, at + 2 * i, four);
      for (int j = 0; j < 8; j++, to += 2 * kLanes) store_shorts(to, four[j / 2] >> j % 2 * 16);
    }
  } else {
    for (int i = 0; i < kLayout.fields; i++)
      for (int lane = 0; lane < kLanes; lane++, to += kBytes)
        std::memcpy(to, rows[lane] + at + i * kBytes, kBytes);
  }
}

// A rule with a `Stored` has other blocks than the file, and makes them with its `widen`.
template <class Rule, class = void>
struct InFile {
  using Type = Rule;
};
template <class Rule>
struct InFile<Rule, std::void_t<typename Rule::Stored>> {
  using Type = typename Rule::Stored;
};
template <class Rule>
constexpr bool kIsWidened = !std::is_same_v<Rule, typename InFile<Rule>::Type>;

template <class Rule>
__attribute__((flatten)) void pack(const std::byte* matrix, size_t row_stride, int64_t rows,
                                   int64_t depth, std::byte* to) {
  using Stored = typename InFile<Rule>::Type;
  constexpr size_t kBytes = Stored::kLayout.bytes(), kPanelBytes = kLanes * kBytes;
  const size_t row_bytes = depth / Rule::kLayout.values * kBytes;
  for (int64_t row = 0; row < rows; row += kLanes) {
    PanelRows panel;
    for (int lane = 0; lane < kLanes; lane++)
      panel[lane] = matrix + std::min(row + lane, rows - 1) * row_stride;
    // The processor foresees one stream far better than a panel's many.
    const std::byte* next_panel = panel[0] + kLanes * row_stride;
    for (size_t at = 0; at < row_bytes; at += kBytes, to += kLanes * Rule::kLayout.bytes()) {
      for (size_t byte = 0; byte < kPanelBytes; byte += kCacheLine)
        __builtin_prefetch(next_panel + at * kLanes + byte, 0, 2);
      if constexpr (kIsWidened<Rule>) {
        alignas(kCacheLine) std::byte stored[kPanelBytes];
        pack_block<Stored>(panel, at, stored);
        Rule::widen(block_at<Stored>(stored), to);
      } else {
        pack_block<Rule>(panel, at, to);
      }
    }
  }
}

}  // namespace tenuto::TENUTO_ISA
