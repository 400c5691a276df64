#include "quantised.h"

#include <bit>

#include "../cpu/kernels.h"
#include "ops.h"

namespace tk {
namespace {

constexpr struct {
  const char *scales, *levels, *scale_levels, *scale_groups, *scale_offset;
} kNames[] = {
    {"scales", "levels", "scale_levels", "scale_groups", "scale_offset"},
    {"scales_first", "levels_first", "scale_levels_first", "scale_groups_first",
     "scale_offset_first"},
    {"scales_second", "levels_second", "scale_levels_second", "scale_groups_second",
     "scale_offset_second"},
    {"scales_third", "levels_third", "scale_levels_third", "scale_groups_third",
     "scale_offset_third"},
};

}  // namespace

ScaleOperands::ScaleOperands(const ScaleTensors& tensors, const Operand& weight,
                             const Operand& lead)
    : scales(kNames[tensors.place].scales, tensors.scales, &lead),
      levels(kNames[tensors.place].levels, tensors.levels, &lead),
      scale_levels(kNames[tensors.place].scale_levels, tensors.scale_levels, &lead),
      scale_groups(kNames[tensors.place].scale_groups, tensors.scale_groups, &lead),
      scale_offset(kNames[tensors.place].scale_offset, tensors.scale_offset, &lead) {
  require(bool(scale_levels) == bool(scale_groups) && bool(scale_levels) == bool(scale_offset),
          scale_levels.name(), ", ", scale_groups.name(), " and ", scale_offset.name(),
          " must be given together");
  require((weight || !scales) && (scales || !levels) && (levels || !scale_levels),
          scale_levels.name(), " need ", levels.name(), ", which need ", scales.name(),
          ", which need ", weight.name());
  if (!scales) return;
  weight.has_dtype(levels ? DType::UInt8 : DType::Int8).has_rank(2).is_within_limits();
  units_ = weight.size(0), features = weight.size(1) * (levels ? 2 : 1);
  require(!weight.is_empty(), weight.name(), " is quantised, and must not be empty");
  require(features < kSizeLimit || weight.is_stand_in(), weight.name(), " has ", features,
          " features, and the limit is ", kSizeLimit - 1);
  if (levels) {
    check_nibbles(weight);
    return;
  }
  require(weight.is_stand_in() || weight.stride(1) == 1 || features == 1, weight.name(),
          " is int8, and must have dense rows");
  scales.is_float().broadcast_view({units_, 1});
}

void ScaleOperands::check_nibbles(const Operand& weight) {
  weight.is_contiguous();
  levels.has_dtype(DType::Float32).has_shape({16}).is_contiguous();
  if (scales.shape().size() == 2) {
    require(units_ % kInterleavedUnits == 0 && !scale_levels, weight.name(),
            " is interleaved, and must have a multiple of ", kInterleavedUnits, " rows and no ",
            scale_levels.name());
    blocks_ = scales.size(0);
    scales.has_dtype(DType::BFloat16).has_shape({blocks_, units_});
  } else {
    blocks_ = scales.has_rank(1).size(0) / units_;
    scales.has_dtype(scale_levels ? DType::UInt8 : DType::Float32).has_shape({units_ * blocks_});
  }
  const uint64_t block = blocks_ > 0 && features % blocks_ == 0 ? features / blocks_ : 0;
  require(block >= 32 && std::has_single_bit(block), scales.name(), " has shape ", scales.shape(),
          ", and must cut each row of ", features,
          " features into blocks whose size is a power of 2, from 32 on");
  scales.is_contiguous();
  scale_levels.has_dtype(DType::Float32).has_shape({256}).is_contiguous();
  const int64_t groups = ceil_div(units_ * blocks_, kScalesInGroup);
  scale_groups.has_dtype(DType::Float32).has_shape({groups}).is_contiguous();
  scale_offset.has_dtype(DType::Float32).has_rank(0);
}

Scales ScaleOperands::views() const {
  View by_unit = levels ? scales.view() : scales.broadcast_view({units_, 1});
  if (levels) {
    const int64_t size = size_of(scales.dtype());
    const bool is_interleaved = scales.shape().size() == 2;
    by_unit.rows = units_, by_unit.cols = blocks_;
    by_unit.row_stride = is_interleaved ? size : blocks_ * size;
    by_unit.col_stride = is_interleaved ? units_ * size : size;
  }
  return {by_unit, levels.view(), scale_levels.view(), scale_groups.view(), scale_offset.view()};
}

Tensor quantised_linear_backward(Mode mode, Tensor grad_out_tensor, Tensor weight_tensor,
                                 Tensor scales, MaybeTensor levels, MaybeTensor scale_levels,
                                 MaybeTensor scale_groups, MaybeTensor scale_offset,
                                 MaybeTensor residual_tensor) {
  Operand grad_out("grad_out", grad_out_tensor), residual("residual", residual_tensor, &grad_out);
  const Operand weight("weight", weight_tensor, &grad_out);
  const ScaleOperands parts({scales, levels, scale_levels, scale_groups, scale_offset}, weight,
                            grad_out);
  grad_out.is_float().has_features().is_within_limits();
  grad_out.has_shape(with_last(grad_out.shape(), weight.size(0)));
  const Shape shape = with_last(grad_out.shape(), parts.features);
  residual.is_float().has_shape(shape);
  if (mode == Mode::Check) return {};

  Operand out = grad_out.allocate(shape, dtype_of_sum(grad_out, residual));
  cpu::kernels().quantised_linear_backward(
      {grad_out.rows_view(), weight.view(), residual.rows_view(), out.rows_view(), parts.views()});
  return out.tensor();
}

Tensor widen_weight(Mode mode, Tensor weight_tensor, Tensor scales, MaybeTensor levels,
                    MaybeTensor scale_levels, MaybeTensor scale_groups, MaybeTensor scale_offset,
                    StringHandle dtype_name) {
  const DType dtype = float_named("dtype", take_string(dtype_name));
  const Operand weight("weight", weight_tensor);
  const ScaleOperands parts({scales, levels, scale_levels, scale_groups, scale_offset}, weight,
                            weight);
  if (mode == Mode::Check) return {};

  const Operand out = weight.allocate({weight.size(0), parts.features}, dtype);
  cpu::kernels().widen_weight({weight.view(), out.view(), parts.views()});
  return out.tensor();
}

}  // namespace tk
