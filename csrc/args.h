// What each kernel is handed, already checked. In every struct the views come first: the emulator
// tests ship them to another process as an array.
#pragma once

#include "view.h"

namespace tk {

enum class Activation : int32_t { Gelu, GeluTanh, Relu, Silu, QuickGelu, ReluSquared };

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
  float softcap;  // unless it is 0, a scaled score s becomes softcap * tanh(s / softcap)
  Band band;
  DropoutRate dropout;
};

struct NormArgs {
  View input, residual, weight, bias, out, sum, seed;
  float eps;
  float weight_offset;  // added to the weight, if there is one
  bool rms;
  bool round_first;  // to the sum's dtype, before the product with the weight
  DropoutRate dropout;
};

// out = start + left * right. `start` may be absent, or be `out`.
struct ProductArgs {
  View left, right, start, out;
};

struct FeedForwardArgs {
  View input, w_in, b_in, w_gate, b_gate, w_out, b_out, out;
  View pre_in, pre_gate;  // the products before the activation, kept for the backward pass
  View seed;
  Activation activation;
  DropoutRate dropout;
};

struct DropoutArgs {
  View input, out, seed;
  DropoutRate dropout;
};

struct RotaryArgs {
  View query, key, query_out, key_out;  // [batch, token, head, dim]
  View cos, sin;                        // [1, batch, token, width]
  bool interleaved;
  bool transposed;  // applies each pair's matrix transposed, which gives the inputs' gradients
};

struct CrossEntropyArgs {
  View logits, target;
  View factors;  // if present, each row of logits becomes this multiple of its gradient
  View losses;
  float smoothing;
  float scale, softcap;  // the loss is of softcap * tanh(scale * logit / softcap), unless that is 0
};

// In the backward passes, a gradient that nobody needs is absent.

struct AttentionBackwardArgs {
  View grad_out, grad_query, grad_key, grad_value;
  View grad_bias;  // float32 zeros, with stride 0 wherever the bias broadcasts
  AttentionArgs forward;
};

struct NormBackwardArgs {
  View grad_out, grad_sum, sum, weight, grad_input, grad_residual;
  View partials;  // [part, weight or bias, width], float32. Has its count of parts even if absent.
  View seed;
  float eps, weight_offset;
  bool rms;
  DropoutRate dropout;
};

struct FeedForwardBackwardArgs {
  View grad_out, w_out;
  View products, grad_products;  // [in or gate, token, unit]
  View hidden;
  View partials;  // of the biases: [part, in or gate, unit], as in NormBackwardArgs
  View seed;
  Activation activation;
  DropoutRate dropout;
};

}  // namespace tk
