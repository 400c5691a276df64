// Attention for a few queries against a cache of keys.
#pragma once

#include "../../args.h"
#include "tile.h"

namespace tk::cpu::TK_ISA {

// Whether `decode` can take the call, and is faster at it than the general kernel.
bool suits_decode(const AttentionArgs& args);
void decode(const AttentionArgs& args);
// The [key, query] products, rounded as `decode` rounds them. Weights that are recomputed from its
// statistics add up to one only with these.
void decode_products(const Matrix& key, const Matrix& query, const Tile& out);

}  // namespace tk::cpu::TK_ISA
