// The operands that make up a quantised weight. args.h describes their formats.
#pragma once

#include "tensors.h"

namespace tk {

struct ScaleTensors {
  MaybeTensor scales, levels, scale_levels, scale_groups, scale_offset;
  int place = 0;  // from 1 on in an op with several weights, whose arguments' names say which
};

// Checked against the weight's codes. With no scales the weight is an ordinary one.
class ScaleOperands {
 public:
  ScaleOperands(const ScaleTensors& tensors, const Operand& weight, const Operand& lead);

  explicit operator bool() const { return bool(scales); }
  Scales views() const;

  const Operand scales, levels, scale_levels, scale_groups, scale_offset;
  int64_t features = 0;  // of a quantised weight

 private:
  void check_nibbles(const Operand& weight);

  int64_t units_ = 0, blocks_ = 1;
};

}  // namespace tk
