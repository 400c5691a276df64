// The op schemas. The Triton implementations are registered from Python, in backends/cuda.py.
#include "bindings/ops.h"

#include <torch/csrc/stable/library.h>

#include "cpu/kernels.h"

// The tests link these bindings to emulated kernels, under a second name.
#ifndef TK_LIBRARY
#define TK_LIBRARY transformer_kernels
#endif
#define TK_DEFINE(name, m) STABLE_TORCH_LIBRARY(name, m)
#define TK_IMPLEMENT(name, key, m) STABLE_TORCH_LIBRARY_IMPL(name, key, m)

namespace {

void select_cpu_isa(StringHandle isa) { tk::cpu::select(tk::take_string(isa).c_str()); }

double burn_cpu(bool bfloat16, int64_t steps) {
  tk::require(steps >= 0 && steps < tk::kSizeLimit, "steps must be 0 to ", tk::kSizeLimit - 1);
  return tk::cpu::kernels().burn(bfloat16 ? tk::DType::BFloat16 : tk::DType::Float32, steps);
}

}  // namespace

// A softcap of 0 stands for none.
TK_DEFINE(TK_LIBRARY, m) {
  m.def(
      "attention_forward(Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? attn_mask, "
      "Tensor? key_mask, Tensor? seed, float scale, int left, int right, bool bottom_right, "
      "float dropout_p, float softcap) -> (Tensor out, Tensor stats)");
  m.def(
      "packed_attention_forward(Tensor query, Tensor key, Tensor value, Tensor cu_seqlens_q, "
      "Tensor cu_seqlens_k, Tensor? seed, SymInt max_seqlen_q, SymInt max_seqlen_k, float scale, "
      "int left, int right, bool bottom_right, float dropout_p, float softcap) "
      "-> (Tensor out, Tensor stats)");
  m.def(
      "add_norm_forward(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, "
      "Tensor? seed, float eps, bool rms, float dropout_p, float weight_offset, bool round_first, "
      "bool keep_sum, bool float_out) -> (Tensor out, Tensor sum)");
  m.def("linear_forward(Tensor input, Tensor weight, Tensor? bias) -> Tensor");
  m.def(
      "feed_forward_forward(Tensor input, Tensor w_in, Tensor? b_in, Tensor? w_gate, "
      "Tensor? b_gate, Tensor w_out, Tensor? b_out, Tensor? seed, str activation, "
      "float dropout_p, bool keep_products) -> (Tensor out, Tensor products)");
  m.def("dropout_forward(Tensor input, Tensor seed, float dropout_p) -> Tensor");
  m.def(
      "rotary_forward(Tensor query, Tensor? key, Tensor cos, Tensor sin, bool interleaved, "
      "bool transposed) -> (Tensor query_out, Tensor key_out)");

  // `needs` has a bit for each result. Those that are not needed come back empty.
  m.def(
      "attention_backward(Tensor grad_out, Tensor out, Tensor stats, Tensor query, Tensor key, "
      "Tensor value, Tensor? bias, Tensor? attn_mask, Tensor? key_mask, Tensor? seed, float scale, "
      "int left, int right, bool bottom_right, float dropout_p, float softcap, int needs) "
      "-> (Tensor grad_query, Tensor grad_key, Tensor grad_value, Tensor grad_bias)");
  m.def(
      "packed_attention_backward(Tensor grad_out, Tensor out, Tensor stats, Tensor query, "
      "Tensor key, Tensor value, Tensor cu_seqlens_q, Tensor cu_seqlens_k, Tensor? seed, "
      "SymInt max_seqlen_q, SymInt max_seqlen_k, float scale, int left, int right, "
      "bool bottom_right, float dropout_p, float softcap, int needs) "
      "-> (Tensor grad_query, Tensor grad_key, Tensor grad_value)");
  m.def(
      "add_norm_backward(Tensor grad_out, Tensor? grad_sum, Tensor sum, Tensor? weight, "
      "Tensor? seed, float eps, bool rms, float dropout_p, float weight_offset, "
      "str input_dtype, int needs) "
      "-> (Tensor grad_input, Tensor grad_residual, Tensor grad_weight_and_bias)");
  m.def(
      "feed_forward_backward(Tensor grad_out, Tensor w_out, Tensor products, Tensor? seed, "
      "str activation, float dropout_p, int needs) "
      "-> (Tensor grad_products, Tensor hidden, Tensor grad_biases)");

  // The two steps of the loss. backends/cross_entropy.py runs them chunk by chunk.
  m.def("product_into(Tensor(a!) out, Tensor left, Tensor right, Tensor? start) -> ()");
  m.def(
      "cross_entropy_rows(Tensor(a!) logits, Tensor target, Tensor? factors, "
      "float label_smoothing, float logit_scale, float softcap) -> Tensor");
  m.def(
      "linear_cross_entropy_forward(Tensor input, Tensor weight, Tensor? bias, Tensor target, "
      "float label_smoothing, float logit_scale, float softcap, bool reduce, int needs) "
      "-> (Tensor loss, Tensor grad_input, Tensor grad_weight, Tensor grad_bias)");
  m.def(
      "linear_cross_entropy_backward(Tensor grad_losses, Tensor input, Tensor weight, "
      "Tensor? bias, Tensor target, float label_smoothing, float logit_scale, "
      "float softcap, int needs) "
      "-> (Tensor grad_input, Tensor grad_weight, Tensor grad_bias)");

  m.def("select_cpu_isa(str isa) -> ()");
  m.def("burn_cpu(bool bfloat16, int steps) -> float");
}

TK_IMPLEMENT(TK_LIBRARY, CPU, m) {
  m.impl("attention_forward", TORCH_BOX(&tk::attention_forward));
  m.impl("packed_attention_forward", TORCH_BOX(&tk::packed_attention_forward));
  m.impl("add_norm_forward", TORCH_BOX(&tk::add_norm_forward));
  m.impl("linear_forward", TORCH_BOX(&tk::linear_forward));
  m.impl("feed_forward_forward", TORCH_BOX(&tk::feed_forward_forward));
  m.impl("dropout_forward", TORCH_BOX(&tk::dropout_forward));
  m.impl("rotary_forward", TORCH_BOX(&tk::rotary_forward));
  m.impl("attention_backward", TORCH_BOX(&tk::attention_backward));
  m.impl("packed_attention_backward", TORCH_BOX(&tk::packed_attention_backward));
  m.impl("add_norm_backward", TORCH_BOX(&tk::add_norm_backward));
  m.impl("feed_forward_backward", TORCH_BOX(&tk::feed_forward_backward));
  m.impl("product_into", TORCH_BOX(&tk::product_into));
  m.impl("cross_entropy_rows", TORCH_BOX(&tk::cross_entropy_rows));
}

#ifdef TK_WITH_CUDA
TK_IMPLEMENT(TK_LIBRARY, CUDA, m) {
  m.impl("add_norm_forward", TORCH_BOX(&tk::add_norm_forward));
  m.impl("add_norm_backward", TORCH_BOX(&tk::add_norm_backward));
}
#endif

TK_IMPLEMENT(TK_LIBRARY, CompositeExplicitAutograd, m) {
  m.impl("select_cpu_isa", TORCH_BOX(&select_cpu_isa));
  m.impl("burn_cpu", TORCH_BOX(&burn_cpu));
}
