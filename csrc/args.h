// What each kernel is handed, already checked. In every struct the views come first: the emulator
// tests ship them to another process as an array.
#pragma once

#include "view.h"

namespace tk {

enum class Activation : int32_t { Gelu, GeluTanh, Relu, Silu };

// An element is dropped when its 16-bit draw is below `threshold`; the others are scaled.
struct DropoutRate {
  uint32_t threshold;
  float scale;
};

// Query i sees keys i + shift - left to i + shift + right. The shift is zero, or with
// `bottom_right` whatever lines the last query up with the last key. A negative reach is endless.
struct Band {
  int64_t left, right;
  bool bottom_right;
};

struct AttentionArgs {
  View query, key, value, out;
  View stats;               // [batch, head, 2, query]: each row's maximum and 1 / sum
  View bias, mask;          // [batch, head, query, key]
  View key_mask;            // [batch, head, 1, key]
  View q_starts, k_starts;  // packed batches: one batch of tokens, cut at these int32 offsets
  View seed;
  int64_t longest_query;
  float scale;
  Band band;
  DropoutRate dropout;
};

struct NormArgs {
  View input, residual, weight, bias, out, sum, seed;
  float eps;
  bool rms;
  DropoutRate dropout;
};

struct LinearArgs {
  View input, weight, bias, out;
};

struct FeedForwardArgs {
  View input, w_in, b_in, w_gate, b_gate, w_out, b_out, out;
  View pre_in, pre_gate;  // the products before the activation, kept for the backward pass
  View seed;
  Activation activation;
  DropoutRate dropout;
};

}  // namespace tk
