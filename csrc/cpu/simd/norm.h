// Row statistics, shared by the norm's forward and backward passes.
#pragma once

#include "partition.h"

namespace tk::cpu::TK_ISA {

// Adds up term(c) over a row's vectors. Sums are nested, which hides their latency and keeps their
// error small at any width.
template <class Term>
TK_INLINE float sum_over_row(int64_t width, const Term& term) {
  constexpr int64_t kGroup = 4 * kLanes, kBlock = 16 * kGroup;
  Vec total = {};
  int64_t c = 0;
  while (c + kGroup <= width) {
    Vec block = {};
    for (const int64_t end = least(c + kBlock, width); c + kGroup <= end; c += kGroup) {
      block += (term(c) + term(c + kLanes)) + (term(c + 2 * kLanes) + term(c + 3 * kLanes));
    }
    total += block;
  }
  for (; c < width; c += kLanes) total += lane_numbers() < int32_t(width - c) ? term(c) : Vec{};
  return sum(total);
}

struct Moments {
  float mean, inverse_deviation;
};

// The variance is taken about the mean: E[x^2] - E[x]^2 cancels when the mean is large.
TK_INLINE Moments moments(const float* row, int64_t width, float eps, bool rms) {
  const float mean = rms ? 0 : sum_over_row(width, [&](int64_t c) { return load(row + c); }) / width;
  const float squares = sum_over_row(width, [&](int64_t c) {
    const Vec centred = load(row + c) - mean;
    return centred * centred;
  });
  return {mean, 1 / __builtin_sqrtf(squares / width + eps)};
}

// A norm's weight as a row of float32. An absent weight is all ones.
TK_INLINE Tile read_weight(Scratch& scratch, const Matrix& weight, int64_t width) {
  const Tile tile = Tile::allocate(scratch, 1, width);
  weight ? read(weight, tile) : fill(tile, 1);
  return tile;
}

}  // namespace tk::cpu::TK_ISA
