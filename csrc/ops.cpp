// The op schemas. The Triton implementations are registered from Python, in backends/cuda.py.
#include "bindings/ops.h"

#include <torch/csrc/stable/library.h>

#include "bindings/tape.h"
#include "cpu/kernels.h"

// The tests link these bindings to emulated kernels, under other names.
#ifndef TK_LIBRARY
#define TK_LIBRARY transformer_kernels
#define TK_CHECKS tk_checks
#define TK_TAPES tk_tapes
#endif
#define TK_DEFINE(name, m) STABLE_TORCH_LIBRARY(name, m)
#define TK_IMPLEMENT(name, key, m) STABLE_TORCH_LIBRARY_IMPL(name, key, m)

namespace {

using Text = const std::string&;

// A binding serves its op, and the op of the same name in TK_CHECKS, which only checks.
template <auto Function>
struct Op;

template <class Result, class... Args, Result (*Function)(tk::Mode, Args...)>
struct Op<Function> {
  static Result run(Args... args) { return Function(tk::Mode::Run, std::move(args)...); }
  static void check(Args... args) { Function(tk::Mode::Check, std::move(args)...); }
};

// Calls visit(op, name, arguments, results). backends/arguments.py has the same lists.
//
// A softcap of 0 stands for none, and an empty `out_dtype` for the usual one. `needs` has a bit for
// each result, and those that are not needed come back empty.
template <class Visit>
void each_op(const Visit& visit) {
  const std::string heads =
      "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? alibi_slopes, "
      "Tensor? sinks, ";
  const std::string scoring =
      "float scale, int left, int right, bool bottom_right, float dropout_p, float softcap";
  const std::string dense =
      heads + "Tensor? attn_mask, Tensor? mask_blocks, Tensor? key_mask, Tensor? seed, " + scoring;
  const std::string packed = heads +
                             "Tensor cu_seqlens_q, Tensor cu_seqlens_k, Tensor? seed, "
                             "SymInt max_seqlen_q, SymInt max_seqlen_k, bool trusts_offsets, " +
                             scoring;
  visit(Op<tk::attention_forward>{}, "attention_forward", dense, "Tensor out, Tensor stats");
  visit(Op<tk::packed_attention_forward>{}, "packed_attention_forward", packed,
        "Tensor out, Tensor stats");
  // With `joined`, the first result holds the heads of the first three, token by token.
  const auto backward = [](Text forward) {
    return "Tensor grad_out, Tensor out, Tensor stats, " + forward + ", int needs, bool joined";
  };
  const std::string gradients =
      "Tensor grad_query, Tensor grad_key, Tensor grad_value, Tensor grad_bias";
  visit(Op<tk::attention_backward>{}, "attention_backward", backward(dense), gradients);
  visit(Op<tk::packed_attention_backward>{}, "packed_attention_backward", backward(packed),
        gradients);
  visit(Op<tk::summarise_mask>{}, "summarise_mask", "Tensor attn_mask",
        "Tensor mask_blocks, Tensor seen_keys");

  visit(Op<tk::add_norm_forward>{}, "add_norm_forward",
        "Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? input_scale, "
        "Tensor? seed, float eps, bool rms, float dropout_p, float input_factor, "
        "float weight_offset, bool round_first, bool keep_sum, str out_dtype",
        "Tensor out, Tensor sum");
  // `column_sums` has the gradients of the weight and the bias. A fourth bit of `needs` adds a row:
  // the gradient of `input_scale` if `input` is given, or else the sum of `grad_input`'s rows.
  visit(Op<tk::add_norm_backward>{}, "add_norm_backward",
        "Tensor grad_out, Tensor? grad_sum, Tensor sum, Tensor? weight, Tensor? input, "
        "Tensor? input_scale, Tensor? seed, float eps, bool rms, float dropout_p, "
        "float input_factor, float weight_offset, str input_dtype, int needs",
        "Tensor grad_input, Tensor grad_residual, Tensor column_sums");

  visit(Op<tk::linear_forward>{}, "linear_forward",
        "Tensor input, Tensor weight, Tensor? bias, Tensor? residual", "Tensor out");
  visit(Op<tk::qkv_forward>{}, "qkv_forward",
        "Tensor input, Tensor w_query, Tensor? b_query, Tensor w_key, Tensor? b_key, "
        "Tensor w_value, Tensor? b_value",
        "Tensor query, Tensor key, Tensor value");
  visit(Op<tk::product_into>{}, "product_into",
        "Tensor(a!) out, Tensor left, Tensor right, Tensor? start", "");
  visit(Op<tk::feed_forward_forward>{}, "feed_forward_forward",
        "Tensor input, Tensor w_in, Tensor? b_in, Tensor? w_gate, Tensor? b_gate, Tensor w_out, "
        "Tensor? b_out, Tensor? residual, Tensor? seed, str activation, float dropout_p, "
        "bool keep_products",
        "Tensor out, Tensor products");
  visit(Op<tk::feed_forward_backward>{}, "feed_forward_backward",
        "Tensor grad_out, Tensor w_out, Tensor products, Tensor? seed, str activation, "
        "float dropout_p, int needs",
        "Tensor grad_products, Tensor hidden, Tensor grad_biases");

  // `gate` is "concatenated", "interleaved" or empty, and a `limit` of 0 stands for none.
  // `products` has a row of w_in's outputs for each of `expert_indices`, in the order of their
  // stable sort.
  const std::string choices = "Tensor expert_indices, Tensor expert_weights, ";
  const std::string hidden_layer =
      "str activation, str gate, float limit, float alpha, float up_offset, bool weight_inputs, ";
  visit(Op<tk::moe_forward>{}, "moe_forward",
        "Tensor input, " + choices +
            "Tensor w_in, Tensor? b_in, Tensor w_out, Tensor? b_out, Tensor? residual, " +
            hidden_layer + "bool keep_products",
        "Tensor out, Tensor products");
  visit(Op<tk::moe_backward>{}, "moe_backward",
        "Tensor grad_out, Tensor products, Tensor? input, " + choices +
            "Tensor w_in, Tensor w_out, Tensor? b_out, " + hidden_layer + "int needs",
        "Tensor grad_input, Tensor grad_expert_weights, Tensor grad_w_in, Tensor grad_b_in, "
        "Tensor grad_w_out, Tensor grad_b_out");

  // A head gets an RMSNorm first if its weight is given.
  const std::string tables = "Tensor cos, Tensor sin, Tensor? query_weight, Tensor? key_weight, ";
  const std::string turning = "float eps, float weight_offset, bool round_first, bool interleaved";
  visit(Op<tk::rotary_forward>{}, "rotary_forward",
        "Tensor query, Tensor? key, " + tables + turning + ", str out_dtype",
        "Tensor query_out, Tensor key_out");
  // `grad_heads` has the query's heads, then the key's, then a copy of `grad_value`'s.
  visit(Op<tk::rotary_backward>{}, "rotary_backward",
        "Tensor grad_query, Tensor? grad_key, Tensor? grad_value, Tensor? query, Tensor? key, " +
            tables + "float eps, float weight_offset, bool interleaved, str input_dtype",
        "Tensor grad_heads, Tensor grad_weights");
  visit(Op<tk::rotary_into_cache>{}, "rotary_into_cache",
        "Tensor query, Tensor key, Tensor value, " + tables +
            "Tensor(a!) cached_keys, Tensor(b!) cached_values, Tensor start, " + turning,
        "Tensor query_out");

  // A step of generation. `norm` is "layer" or "rms", and like `activation` is empty for none.
  // With a branch, the input first becomes `branch_residual + rms_norm(input, branch_weight)`.
  // `stream` is what a later residual needs: that sum, or with no branch the norm's result.
  // `starts_early` lets a GPU read the weights while the kernel before is still running.
  const std::string products =
      "Tensor input, Tensor? norm_weight, Tensor? norm_bias, Tensor w_first, Tensor? b_first, "
      "Tensor? w_second, Tensor? b_second, Tensor? w_third, Tensor? b_third, Tensor? residual, "
      "Tensor? branch_weight, Tensor? branch_residual, ";
  const std::string fused =
      "str norm, float eps, float weight_offset, bool round_first, bool keep_stream, "
      "str activation, bool starts_early";
  visit(Op<tk::decode_linear>{}, "decode_linear", products + fused, "Tensor out, Tensor stream");
  // The same for any number of tokens, where a weight that has scales is quantised: see args.h.
  // Its codes are int8, or uint8 of half as many columns. The scales of those are a vector, or
  // if it is interleaved [block, unit].
  const auto levels = [](Text of) {
    return "Tensor? levels" + of + ", Tensor? scale_levels" + of + ", Tensor? scale_groups" + of +
           ", Tensor? scale_offset" + of + ", ";
  };
  std::string scales;
  for (const std::string of : {"_first", "_second", "_third"}) {
    scales += "Tensor? scales" + of + ", " + levels(of);
  }
  visit(Op<tk::quantised_linear>{}, "quantised_linear", products + scales + fused,
        "Tensor out, Tensor stream");
  const std::string quantised = "Tensor weight, Tensor scales, " + levels("");
  visit(Op<tk::quantised_linear_backward>{}, "quantised_linear_backward",
        "Tensor grad_out, " + quantised + "Tensor? residual", "Tensor grad_input");
  visit(Op<tk::widen_weight>{}, "widen_weight", quantised + "str dtype", "Tensor out");
  // The cache is a ring: the token at `position` takes that slot modulo the count of slots, and
  // sees all that have been filled. With no key nothing is written, and with no position either
  // every slot is seen. With a key and no value, the values are the keys' first features.
  visit(Op<tk::decode_attention>{}, "decode_attention",
        "Tensor query, Tensor? key, Tensor? value, Tensor? cos, Tensor? sin, Tensor? query_weight, "
        "Tensor? key_weight, Tensor(a!) cached_keys, Tensor(b!) cached_values, Tensor? position, "
        "Tensor? bias, Tensor? key_mask, Tensor? sinks, float scale, float softcap, float eps, "
        "float weight_offset, bool round_first, bool interleaved, int rotary_start, "
        "bool starts_early",
        "Tensor out");

  visit(Op<tk::dropout_forward>{}, "dropout_forward", "Tensor input, Tensor seed, float dropout_p",
        "Tensor out");
  visit(Op<tk::cross_entropy_rows>{}, "cross_entropy_rows",
        "Tensor(a!) logits, Tensor target, Tensor? factors, Tensor? entropy_factors, "
        "float label_smoothing, float logit_scale, float softcap, bool with_statistics",
        "Tensor losses, Tensor statistics");
}

void select_cpu_isa(StringHandle isa) { tk::cpu::select(tk::take_string(isa).c_str()); }

double burn_cpu(bool bfloat16, int64_t steps) {
  tk::require(steps >= 0 && steps < tk::kSizeLimit, "steps must be 0 to ", tk::kSizeLimit - 1);
  return tk::cpu::kernels().burn(bfloat16 ? tk::DType::BFloat16 : tk::DType::Float32, steps);
}

}  // namespace

TK_DEFINE(TK_LIBRARY, m) {
  each_op([&](auto, Text name, Text arguments, Text results) {
    m.def((name + "(" + arguments + ") -> (" + results + ")").c_str());
  });
  // backends/cross_entropy.py runs these chunk by chunk, on product_into and cross_entropy_rows.
  m.def(
      "linear_cross_entropy_forward(Tensor input, Tensor weight, Tensor? bias, Tensor target, "
      "float label_smoothing, float logit_scale, float softcap, bool reduce, "
      "bool with_statistics, int needs) "
      "-> (Tensor loss, Tensor statistics, Tensor grad_input, Tensor grad_weight, "
      "Tensor grad_bias)");
  m.def(
      "linear_cross_entropy_backward(Tensor grad_losses, Tensor? grad_entropy, Tensor input, "
      "Tensor weight, Tensor? bias, Tensor target, float label_smoothing, float logit_scale, "
      "float softcap, int needs) "
      "-> (Tensor grad_input, Tensor grad_weight, Tensor grad_bias)");

  m.def("select_cpu_isa(str isa) -> ()");
  m.def("burn_cpu(bool bfloat16, int steps) -> float");
}

TK_IMPLEMENT(TK_LIBRARY, CPU, m) {
  each_op(
      [&](auto op, Text name, Text, Text) { m.impl(name.c_str(), TORCH_BOX(&decltype(op)::run)); });
}

#ifdef TK_WITH_CUDA
TK_IMPLEMENT(TK_LIBRARY, CUDA, m) {
  m.impl("add_norm_forward", TORCH_BOX(&Op<tk::add_norm_forward>::run));
  m.impl("add_norm_backward", TORCH_BOX(&Op<tk::add_norm_backward>::run));
}
#endif

TK_IMPLEMENT(TK_LIBRARY, CompositeExplicitAutograd, m) {
  m.impl("select_cpu_isa", TORCH_BOX(&select_cpu_isa));
  m.impl("burn_cpu", TORCH_BOX(&burn_cpu));
}

#ifdef TK_CHECKS
TK_DEFINE(TK_CHECKS, m) {
  each_op([&](auto, Text name, Text arguments, Text) {
    m.def((name + "(" + arguments + ") -> ()").c_str());
  });
  m.def(
      "linear_cross_entropy(Tensor input, Tensor weight, Tensor? bias, Tensor target, "
      "float label_smoothing, float logit_scale, float softcap) -> ()");
  m.def("offsets(str side, Tensor cu_seqlens, int tokens, int max_seqlen) -> ()");
}

TK_IMPLEMENT(TK_CHECKS, CompositeExplicitAutograd, m) {
  each_op([&](auto op, Text name, Text, Text) {
    m.impl(name.c_str(), TORCH_BOX(&decltype(op)::check));
  });
  m.impl("linear_cross_entropy", TORCH_BOX(&tk::check_linear_cross_entropy));
  m.impl("offsets", TORCH_BOX(&tk::check_offsets));
}
#endif

#ifdef TK_TAPES
TK_DEFINE(TK_TAPES, m) {
  m.def("begin() -> ()");
  m.def("end() -> int");
  m.def("replay(int tape, int batch, int live) -> ()");
  m.def("drop(int tape) -> ()");
}

TK_IMPLEMENT(TK_TAPES, CompositeExplicitAutograd, m) {
  m.impl("begin", TORCH_BOX(&tk::tape::begin));
  m.impl("end", TORCH_BOX(&tk::tape::end));
  m.impl("replay", TORCH_BOX(&tk::tape::replay));
  m.impl("drop", TORCH_BOX(&tk::tape::drop));
}
#endif
