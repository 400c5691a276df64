// From torch's tensors to checked views, and back.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <numeric>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>

#include "../args.h"
#include "shape.h"

namespace tk {

using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

std::string to_text(const Shape& shape);
std::string to_text(DType dtype);
std::string to_text(int64_t number);
inline std::string to_text(const char* text) { return text; }
inline std::string to_text(const std::string& text) { return text; }

// Python sees this as a ValueError.
template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) throw std::invalid_argument((to_text(parts) + ...));
}

// Of a matrix's rows and of its width. The GPU kernels count both in 32 bits, and a product of two
// must not overflow a count of bytes.
constexpr int64_t kSizeLimit = 1 << 30;

// Takes over a `str` argument. torch's own conversion to std::string leaks a copy on every call.
std::string take_string(StringHandle handle);

// A named argument of an op, which may be absent. Its checks pass if it is.
//
// A meta tensor stands in for the operand of a call that runs on torch's ops. It may be float64,
// and the kernels' limits do not apply to it.
class Operand {
 public:
  // `lead` is the op's first tensor, whose device every other must share.
  Operand(const char* name, const MaybeTensor& tensor, const Operand* lead = nullptr);

  explicit operator bool() const { return tensor_.has_value(); }
  const char* name() const { return name_; }
  const Tensor& tensor() const { return *tensor_; }
  const Shape& shape() const { return shape_; }
  int64_t size(int64_t dim) const { return shape_[dim < 0 ? dim + shape_.size() : dim]; }
  int64_t stride(int64_t dim) const { return strides_[dim]; }
  bool is_empty() const { return std::ranges::count(shape_, 0) > 0; }
  // Of [..., features].
  int64_t row_count() const {
    return std::accumulate(shape_.begin(), shape_.end() - 1, int64_t(1), std::multiplies());
  }
  DType dtype() const { return dtype_; }
  bool is_stand_in() const { return device_.first == aoti_torch_device_type_meta(); }

  const Operand& is_float() const;
  const Operand& has_dtype(DType dtype) const;
  const Operand& has_rank(int64_t rank) const;
  const Operand& has_shape(const Shape& shape) const;
  const Operand& has_features() const;      // at least one dimension
  const Operand& is_within_limits() const;  // as [..., features]
  const Operand& is_contiguous() const;
  const Operand& is_writable() const;  // no two elements share memory
  // Neither starts before the other ends.
  const Operand& is_apart_from(const Operand& written) const;
  bool is_same_as(const Operand& other) const;
  // Whether it starts where `whole` does and has its strides. A stand-in is taken to.
  bool is_slice_of(const Operand& whole) const;

  // The trailing dimensions as [batch, head, row, col]. Missing ones have size 1.
  View view() const;
  // [tokens, heads, dim] as a batch of one.
  View packed_view() const;
  View broadcast_view(const Shape& shape) const;
  // [..., features] as a matrix. Copies the tensor if its leading dimensions do not merge.
  View rows_view();

  // A new tensor on this one's device. With `order`, strides fall in that order of dimensions.
  Operand allocate(const Shape& shape, DType dtype, const Shape& order = {}) const;
  // Stands for a result that was not asked for. Its views are absent.
  Operand nothing(DType dtype) const { return allocate({0}, dtype); }

 private:
  using Device = std::pair<int32_t, int32_t>;  // type and index

  Operand() = default;
  void check_storage() const;
  const char* data() const { return static_cast<const char*>(tensor_->const_data_ptr()); }
  int64_t span() const;  // bytes from the first element to the end of the last

  // Each question to torch is a call into its library, so the answers are kept.
  const char* name_ = "output";
  MaybeTensor tensor_;
  Shape shape_, strides_;
  DType dtype_ = DType::Float32;
  Device device_;
  bool may_be_float64_ = false;
};

// Float32 sums over rows, made in parts that need no atomics and added up afterwards.
class PartialSums {
 public:
  PartialSums(const Operand& lead, bool needed, int64_t parts, int64_t count, int64_t width);
  View view() const;
  Tensor total() const;  // [count, width]

 private:
  int64_t parts_;
  bool needed_;
  Operand sums_;
};

// `needs` has one bit for each gradient that a backward op can return, the first lowest.
inline bool is_needed(int64_t needs, int index) { return needs >> index & 1; }

DType float_named(const char* argument, const std::string& name);

// As torch promotes them. The residual may be absent.
inline DType dtype_of_sum(const Operand& input, const Operand& residual) {
  return residual && residual.dtype() != input.dtype() ? DType::Float32 : input.dtype();
}

View with_heads_and_rows_swapped(View view);

Shape with_last(Shape shape, int64_t size);

// The kernels hold a scale or a softcap as float32.
constexpr double kLargestFactor = 1e38;

inline float checked_softcap(double softcap) {
  require(softcap >= 0 && softcap <= kLargestFactor, "softcap must be above 0 and finite");
  return softcap;
}

// Checks the rate, and that a seed came with it.
DropoutRate dropout_rate(double p, const Operand& seed);

}  // namespace tk
