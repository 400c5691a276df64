// What each kernel is handed, already checked. In every struct the views come first, so that a
// replay can move them to other memory.
#pragma once

#include <cstddef>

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

// What a square block of a boolean mask leaves visible.
constexpr int64_t kMaskBlock = 64;
enum class Coverage : int32_t { Empty, Mixed, Full };

struct MaskSummaryArgs {
  View mask;
  View blocks;  // [batch, head, query block, key block]. Those past the last key are empty.
  View seen;    // [batch, head, 1, key]
};

struct AttentionArgs {
  View query, key, value, out;
  View stats;               // [batch, head, 2, query]: each row's maximum and 1 / sum
  View bias, mask;          // [sequence, head, query, key], counted within the sequence
  View alibi_slopes;        // [sequence, head]: what a score loses for each step of distance
  View sinks;               // [head]: one more score in each row, which has no value
  View mask_blocks;         // the mask's summary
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
  View input, residual, weight, bias, input_scale, out, sum, seed;
  float eps;
  float input_factor;   // the input is multiplied by this, and by the vector `input_scale`
  float weight_offset;  // added to the weight, if there is one
  bool rms;
  bool round_first;  // to the sum's dtype, before the product with the weight
  DropoutRate dropout;
};

// out = bias + left * right + residual. The last may be `out` itself.
struct ProductArgs {
  View left, right, bias, residual, out;
};

struct QkvArgs {
  View input, weights[3], biases[3], outs[3];
};

struct FeedForwardArgs {
  View input, w_in, b_in, w_gate, b_gate, w_out, b_out, residual, out;
  View pre_in, pre_gate;  // the products before the activation, kept for the backward pass
  View seed;
  Activation activation;
  DropoutRate dropout;
};

// How the rows of an expert's first weight hold its gate: before the other rows, or between them.
enum class Gate : int32_t { None, Concatenated, Interleaved };

// A mixture of feed-forward blocks, and the ones that each token has chosen.
struct Experts {
  View indices, weights;          // [token, choice]. It is the kernel that checks the indices.
  View w_in, b_in, w_out, b_out;  // [expert, output, feature] and [expert, output]
  Activation activation;
  Gate gate;
  float limit, alpha, up_offset;  // a limit of 0 is none
  bool weight_inputs;
};

struct MoeArgs {
  View input, residual, out;
  View products;  // of w_in: a row for each choice, in the order of a stable sort by expert
  Experts experts;
};

constexpr int64_t kScalesInGroup = 256, kInterleavedUnits = 32;

// What gives the codes of a quantised weight, [unit, feature], their values. There are three
// formats.
//
// int8:        code * scales[unit, 0]
// 4 bits:      levels[code] * scales[unit, block]. A byte holds two features, the first in its high
//              half. The scales are float32, or themselves codes, of which the i-th stands for
//              scale_levels[code] * scale_groups[i / kScalesInGroup] + scale_offset.
// interleaved: the same with bfloat16 scales, as bitsandbytes repacks it on a CPU. Each band of 32
//              units has 32 bytes for each two features. Byte 2 * u + f has feature f of unit u in
//              its low half, and of unit u + 16 in its high half.
struct Scales {
  View scales, levels, scale_levels, scale_groups, scale_offset;
};

// out = grad_out * weight + residual
struct QuantisedBackwardArgs {
  View grad_out, weight, residual, out;
  Scales scales;
};

struct WidenArgs {
  View weight, out;
  Scales scales;
};

enum class NormKind : int32_t { None, Layer, Rms };

// The projections of norm(input), side by side in `out`. With an activation there is only one, or
// two of which the second is the gate. The residual is added last.
struct DecodeLinearArgs {
  View input, norm_weight, norm_bias, weights[3], biases[3], residual, out;
  View branch_weight, branch_residual;  // the input first becomes residual + rms_norm(input)
  View stream;                          // for a later residual: that sum, or else norm(input)
  Scales scales[3];                     // of the weights that are quantised
  int64_t weight_count;
  float eps, weight_offset;
  NormKind norm;
  Activation activation;
  bool activates, round_first;
};

struct DropoutArgs {
  View input, out, seed;
  DropoutRate dropout;
};

struct Rotation {
  View cos, sin;                  // [1, batch, token, width]
  View query_weight, key_weight;  // of an RMSNorm over each head, which comes first
  float eps, weight_offset;
  bool round_first, interleaved;
  int64_t start = 0;  // the first feature that is turned
};

struct RotaryArgs {
  View query, key, query_out, key_out;  // [batch, token, head, dim]
  View value, value_out;                // only copied
  Rotation rotation;
};

struct CrossEntropyArgs {
  View logits, target;
  View factors;          // if present, each row of logits becomes this multiple of its gradient
  View entropy_factors;  // if present, this multiple of its entropy's gradient is added
  View losses;
  View statistics;  // if present, a row's entropy, mean, and 1 if its first maximum is its target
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
  View grad_out, grad_sum, sum, weight, input, input_scale, grad_input, grad_residual;
  // [part, 2 or 3, width], float32, with its count of parts even if absent. The rows are the
  // gradients of the weight, of the bias, and of `input_scale` or, with no `input`, of a bias in
  // it.
  View partials;
  View seed;
  float eps, input_factor, weight_offset;
  bool rms;
  DropoutRate dropout;
};

struct RotaryBackwardArgs {
  View grad_query, grad_key, grad_value;
  View query, key;  // only where there is a norm
  View grad_heads;  // the three gradients, side by side
  View partials;    // [part, query or key, dim], as in NormBackwardArgs
  Rotation rotation;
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

struct MoeBackwardArgs {
  View grad_out, products, input;
  View grad_input, grad_weights, grad_w_in, grad_b_in, grad_w_out, grad_b_out;
  Experts experts;
};

// Of any of these structs. What follows its views is smaller than one.
template <class Args, class Visit>
void each_view(Args& args, const Visit& visit) {
  View* views = reinterpret_cast<View*>(&args);
  for (size_t i = 0; i < sizeof(Args) / sizeof(View); ++i) {
    if (views[i]) visit(views[i]);
  }
}

}  // namespace tk
