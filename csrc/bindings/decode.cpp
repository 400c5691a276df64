// The ops of a step of generation. `starts_early` means nothing to a CPU.
#include <cstring>

#include "../cpu/kernels.h"
#include "heads.h"
#include "layer.h"
#include "ops.h"
#include "tape.h"

namespace tk {
namespace {

// DeepSeek's latent keys and values. Wider ones would not fit a GPU's shared memory.
constexpr int64_t kMaxCachedKeySize = 576, kMaxCachedValueSize = 512;

NormKind norm_named(const std::string& name) {
  require(name.empty() || name == "layer" || name == "rms",
          "norm must be layer, rms or empty, not ", name);
  return name.empty() ? NormKind::None : name == "rms" ? NormKind::Rms : NormKind::Layer;
}

// The position is read on each call, so that a tape follows it.
void attend_at(const View& position, RotaryArgs turn, AttentionArgs attend, int64_t sequences) {
  turn.query.batches = attend.query.batches = sequences;
  if (position) {
    int64_t at;
    std::memcpy(&at, position.data, sizeof at);
    require(at >= 0, "position is ", at, ", which does not fit a cache");
    const int64_t slots = attend.key.rows;
    if (turn.key) turn.key_out = slots_of(attend.key, at % slots, 1);
    if (turn.value) turn.value_out = slots_of(attend.value, at % slots, 1);
    attend.key.rows = attend.value.rows = least(at, slots - 1) + 1;
    attend.bias.cols = attend.key_mask.cols = attend.key.rows;
  }
  cpu::kernels().rotary(turn);
  cpu::kernels().attention(attend);
}

}  // namespace

TensorPair quantised_linear(
    Mode mode, Tensor input_tensor, MaybeTensor norm_weight_tensor, MaybeTensor norm_bias_tensor,
    Tensor w_first, MaybeTensor b_first, MaybeTensor w_second, MaybeTensor b_second,
    MaybeTensor w_third, MaybeTensor b_third, MaybeTensor residual_tensor,
    MaybeTensor branch_weight_tensor, MaybeTensor branch_residual_tensor, MaybeTensor scales_first,
    MaybeTensor levels_first, MaybeTensor scale_levels_first, MaybeTensor scale_groups_first,
    MaybeTensor scale_offset_first, MaybeTensor scales_second, MaybeTensor levels_second,
    MaybeTensor scale_levels_second, MaybeTensor scale_groups_second,
    MaybeTensor scale_offset_second, MaybeTensor scales_third, MaybeTensor levels_third,
    MaybeTensor scale_levels_third, MaybeTensor scale_groups_third, MaybeTensor scale_offset_third,
    StringHandle norm_name, double eps, double weight_offset, bool round_first, bool keep_stream,
    StringHandle activation_name, bool) {
  const std::string norm = take_string(norm_name), activation = take_string(activation_name);
  Operand input("input", input_tensor), residual("residual", residual_tensor, &input);
  const Operand norm_weight("norm_weight", norm_weight_tensor, &input);
  const Operand norm_bias("norm_bias", norm_bias_tensor, &input);
  const Operand branch_weight("branch_weight", branch_weight_tensor, &input);
  Operand branch_residual("branch_residual", branch_residual_tensor, &input);
  const int64_t features = features_of(input);
  const Layer layers[] = {
      {"w_first",
       w_first,
       "b_first",
       b_first,
       input,
       features,
       {scales_first, levels_first, scale_levels_first, scale_groups_first, scale_offset_first, 1}},
      {"w_second",
       w_second,
       "b_second",
       b_second,
       input,
       features,
       {scales_second, levels_second, scale_levels_second, scale_groups_second, scale_offset_second,
        2}},
      {"w_third",
       w_third,
       "b_third",
       b_third,
       input,
       features,
       {scales_third, levels_third, scale_levels_third, scale_groups_third, scale_offset_third,
        3}}};
  require(layers[1].weight || !layers[2].weight, "w_third was given without w_second");
  require(!norm.empty() || !(norm_weight || norm_bias || keep_stream),
          "norm_weight, norm_bias and keep_stream need a norm");
  require(bool(branch_weight) == bool(branch_residual) && (!branch_weight || norm == "rms"),
          "branch_weight and branch_residual must be given together, and need the norm rms");
  branch_residual.has_dtype(input.dtype()).has_shape(input.shape());

  DecodeLinearArgs args = {};
  args.branch_weight = branch_weight.is_float().has_shape({features}).view();
  args.norm_weight = norm_weight.is_float().has_shape({features}).view();
  args.norm_bias = norm_bias.is_float().has_shape({features}).view();
  args.norm = norm_named(norm);
  args.eps = eps, args.weight_offset = weight_offset, args.round_first = round_first;
  int64_t width = 0;
  for (const Layer& layer : layers) {
    if (!layer.weight) break;
    args.weights[args.weight_count] = layer.weight.view();
    args.scales[args.weight_count] = layer.scales.views();
    args.biases[args.weight_count++] = layer.bias.view();
    width += layer.weight.size(0);
  }
  if ((args.activates = !activation.empty())) {
    args.activation = activation_named(activation);
    require(!layers[2].weight, "w_third cannot be given with an activation");
    width = layers[0].weight.size(0);
    if (layers[1].weight) layers[1].weight.has_shape({width, layers[1].weight.size(1)});
  }
  require(width < kSizeLimit || input.is_stand_in(), "w_first and the other weights have ", width,
          " rows, and the limit is ", kSizeLimit - 1);
  const Shape shape = with_last(input.shape(), width);
  residual.has_dtype(input.dtype()).has_shape(shape);
  if (mode == Mode::Check) return {};

  Operand out = input.allocate(shape, input.dtype());
  Operand stream =
      keep_stream ? input.allocate(input.shape(), input.dtype()) : input.nothing(input.dtype());
  args.input = input.rows_view(), args.residual = residual.rows_view();
  args.branch_residual = branch_residual.rows_view();
  args.out = out.rows_view(), args.stream = stream.rows_view();
  const auto work = [all = args, batch = input.size(0)](int64_t sequences) {
    DecodeLinearArgs args = all;
    tape::keep_rows({&args.input, &args.residual, &args.out, &args.stream, &args.branch_residual},
                    sequences, batch);
    cpu::kernels().decode_linear(args);
  };
  if (!out.is_empty() || !stream.is_empty()) {
    tape::run(work, {&input, &norm_weight, &norm_bias, &layers[0].weight, &layers[0].bias,
                     &layers[1].weight, &layers[1].bias, &layers[2].weight, &layers[2].bias,
                     &residual, &branch_weight, &branch_residual, &out, &stream});
    for (const Layer& layer : layers) {
      const ScaleOperands& x = layer.scales;
      if (x) tape::keep({&x.scales, &x.levels, &x.scale_levels, &x.scale_groups, &x.scale_offset});
    }
  }
  return {out.tensor(), stream.tensor()};
}

TensorPair decode_linear(Mode mode, Tensor input, MaybeTensor norm_weight, MaybeTensor norm_bias,
                         Tensor w_first, MaybeTensor b_first, MaybeTensor w_second,
                         MaybeTensor b_second, MaybeTensor w_third, MaybeTensor b_third,
                         MaybeTensor residual, MaybeTensor branch_weight,
                         MaybeTensor branch_residual, StringHandle norm, double eps,
                         double weight_offset, bool round_first, bool keep_stream,
                         StringHandle activation, bool starts_early) {
  return quantised_linear(mode, input, norm_weight, norm_bias, w_first, b_first, w_second, b_second,
                          w_third, b_third, residual, branch_weight, branch_residual, {}, {}, {},
                          {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, norm, eps, weight_offset,
                          round_first, keep_stream, activation, starts_early);
}

Tensor decode_attention(Mode mode, Tensor query_tensor, MaybeTensor key_tensor,
                        MaybeTensor value_tensor, MaybeTensor cos_tensor, MaybeTensor sin_tensor,
                        MaybeTensor query_weight_tensor, MaybeTensor key_weight_tensor,
                        Tensor keys_tensor, Tensor values_tensor, MaybeTensor position_tensor,
                        MaybeTensor bias_tensor, MaybeTensor key_mask_tensor,
                        MaybeTensor sinks_tensor, double scale, double softcap, double eps,
                        double weight_offset, bool round_first, bool interleaved,
                        int64_t rotary_start, bool) {
  const Operand query("query", query_tensor), key("key", key_tensor, &query);
  const Operand value("value", value_tensor, &query), position("position", position_tensor, &query);
  const Operand cos("cos", cos_tensor, &query), sin("sin", sin_tensor, &query);
  const Operand query_weight("query_weight", query_weight_tensor, &query);
  const Operand key_weight("key_weight", key_weight_tensor, &query);
  const Operand keys("cached_keys", keys_tensor, &query);
  const Operand values("cached_values", values_tensor, &query);
  const Operand bias("bias", bias_tensor, &query), key_mask("key_mask", key_mask_tensor, &query);
  const Operand sinks("sinks", sinks_tensor, &query);
  const DType dtype = query.is_float().has_rank(4).is_within_limits().dtype();
  const int64_t batch = query.size(0), heads = query.size(2), dim = query.size(3);
  query.has_shape({batch, 1, heads, dim});
  const int64_t value_dim = values.has_rank(4).size(3);
  for (const auto& [name, size, limit] : {std::tuple{"query", dim, kMaxCachedKeySize},
                                          {"cached_values", value_dim, kMaxCachedValueSize}}) {
    require(size >= 1 && size <= limit, name, " has head size ", size,
            ", and the kernels take 1 to ", limit);
  }
  const int64_t key_heads = keys.has_rank(4).size(1), slots = keys.size(2);
  require(key_heads > 0 && heads > 0 && heads % key_heads == 0, "cached_keys has ", key_heads,
          " heads and query has ", heads, ": query heads must be a multiple of key heads");
  require(slots > 0 && slots < kLengthLimit, "cached_keys has ", slots,
          " slots, and must have 1 to ", kLengthLimit - 1);
  require(key || !value, "value was given without key");
  require(position || !key, "key was given without position");
  key.has_dtype(dtype).has_shape({batch, 1, key_heads, dim});
  value.has_dtype(dtype).has_shape({batch, 1, key_heads, value_dim});
  position.has_dtype(DType::Int64).has_rank(0);
  keys.has_dtype(dtype).has_shape({batch, key_heads, slots, dim});
  values.has_dtype(dtype).has_shape({batch, key_heads, slots, value_dim});
  for (const Operand* cache : {key ? &keys : nullptr, value ? &values : nullptr}) {
    if (!cache) continue;
    cache->is_writable();
    for (const Operand* read : {&query, &key, &value, &position}) read->is_apart_from(*cache);
  }
  if (value) values.is_apart_from(keys);
  require(!key || value || (value_dim <= dim && values.is_slice_of(keys)),
          "with a key and no value, cached_values must be a view of cached_keys' first features");
  require(bool(cos) == bool(sin), "cos and sin must be given together");
  require(cos || !(query_weight || key_weight), "query_weight and key_weight need cos and sin");

  RotaryArgs turn = {};
  if (cos) {
    turn.rotation = rotation_of(query, bool(key), *cos_tensor, *sin_tensor, query_weight_tensor,
                                key_weight_tensor, eps, weight_offset, round_first, interleaved);
  }
  const int64_t unturned = dim - turn.rotation.cos.cols;
  require(rotary_start >= 0 && rotary_start <= unturned, "rotary_start must be 0 to ", unturned,
          ", not ", rotary_start);
  turn.rotation.start = rotary_start;
  AttentionArgs attend = {};
  attend.bias = bias.is_float().broadcast_view({batch, heads, 1, slots});
  key_mask.has_dtype(DType::Bool).has_shape({batch, 1, 1, slots});
  attend.key_mask = key_mask.broadcast_view({batch, heads, 1, slots});
  attend.key_mask.head_stride = 0;
  attend.sinks = sinks.is_float().has_shape({heads}).view();
  attend.longest_query = 1, attend.band = {-1, -1, false};
  attend.scale = scale, attend.softcap = checked_softcap(softcap);
  attend.dropout = dropout_rate(0, Operand("seed", {}));
  if (mode == Mode::Check) return {};

  const Operand turned = query.allocate(query.shape(), dtype);
  const Operand out = query.allocate({batch, 1, heads * value_dim}, dtype);
  const Operand stats = query.allocate({batch, heads, 2, 1}, DType::Float32);
  turn.query = query.view(), turn.query_out = turned.view();
  turn.key = key.view(), turn.value = value.view();
  attend.query = with_heads_and_rows_swapped(turned.view());
  attend.out = out.view();
  attend.out.batches = batch, attend.out.batch_stride = attend.out.head_stride;
  attend.out.heads = heads, attend.out.head_stride = value_dim * size_of(dtype);
  attend.out.cols = value_dim;
  attend.key = keys.view(), attend.value = values.view(), attend.stats = stats.view();
  if (batch > 0) {
    tape::run(std::bind_front(attend_at, position.view(), turn, attend),
              {&query, &key, &value, &cos, &sin, &query_weight, &key_weight, &keys, &values,
               &position, &bias, &key_mask, &sinks, &turned, &out, &stats});
  }
  return out.tensor();
}

}  // namespace tk
