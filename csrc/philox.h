// The generator behind dropout. reference/dropout.py says which element takes which draw.
#pragma once

#include "view.h"

namespace tk {

constexpr int kDrawsPerCall = 8;
constexpr int kGroupCols = 32;    // four calls share this many neighbours
constexpr int kPhiloxRounds = 7;  // the fewest with which Philox passes BigCrush

// `Word` is a uint32_t or a vector of them, and `multiply` gives the halves of a 64-bit product.
template <class Word, class Multiply>
TK_INLINE void philox(Word (&c)[4], uint64_t seed, Multiply multiply) {
  uint32_t key0 = uint32_t(seed), key1 = uint32_t(seed >> 32);
  for (int round = 0; round < kPhiloxRounds; ++round) {
    Word high0, low0, high2, low2;
    multiply(c[0], 0xD2511F53u, high0, low0);
    multiply(c[2], 0xCD9E8D57u, high2, low2);
    c[0] = high2 ^ c[1] ^ key0;
    c[1] = low2;
    c[2] = high0 ^ c[3] ^ key1;
    c[3] = low0;
    key0 += 0x9E3779B9u;
    key1 += 0xBB67AE85u;
  }
}

}  // namespace tk
