#include "tensors.h"

#include <sys/mman.h>

#include <cmath>
#include <memory>

#include "../out_of_memory.h"
#include "tape.h"

namespace tk {
namespace {

struct DTypeEntry {
  int32_t (*code)();
  const char* name;
};

// In the order of DType.
const DTypeEntry kDTypes[] = {
    {aoti_torch_dtype_float32, "float32"}, {aoti_torch_dtype_bfloat16, "bfloat16"},
    {aoti_torch_dtype_float16, "float16"}, {aoti_torch_dtype_bool, "bool"},
    {aoti_torch_dtype_int32, "int32"},     {aoti_torch_dtype_int64, "int64"},
    {aoti_torch_dtype_float64, "float64"}, {aoti_torch_dtype_int8, "int8"},
    {aoti_torch_dtype_uint8, "uint8"},
};

int32_t query(AOTITorchError (*getter)(AtenTensorHandle, int32_t*), const Tensor& tensor) {
  int32_t value;
  TORCH_ERROR_CODE_CHECK(getter(tensor.get(), &value));
  return value;
}

DType dtype_of(const char* name, const Tensor& tensor) {
  const int32_t code = query(aoti_torch_get_dtype, tensor);
  for (const DTypeEntry& entry : kDTypes) {
    if (entry.code() == code) return DType(&entry - kDTypes);
  }
  throw std::invalid_argument(to_text(name) + " has a dtype that the kernels do not take");
}

Shape query(AOTITorchError (*getter)(AtenTensorHandle, int64_t**), const Tensor& tensor,
            int64_t rank) {
  int64_t* first;
  TORCH_ERROR_CODE_CHECK(getter(tensor.get(), &first));
  return Shape(first, first + rank);
}

// From this size on glibc maps each block anew, and faulting in its small pages takes several
// times as long as a norm does.
constexpr int64_t kMappedBytes = 32 << 20;

// It is only advice, so a refusal does no harm.
void ask_for_huge_pages(const char* data, int64_t bytes) {
  constexpr int64_t kPage = 2 << 20;
  const int64_t skipped = -reinterpret_cast<uintptr_t>(data) % kPage;
  madvise(const_cast<char*>(data) + skipped, (bytes - skipped) / kPage * kPage, MADV_HUGEPAGE);
}

[[noreturn]] void fail_to_allocate(int32_t device_type, const char* what, const Shape& shape) {
  throw_out_of_memory(to_text(device_type == aoti_torch_device_type_cuda() ? "CUDA" : "CPU") +
                      " out of memory. Tried to allocate " + what + " of shape " + to_text(shape));
}

// For a call of torch's on a checked tensor, which then fails only if it cannot allocate. The
// stable ABI reports every failure as the same error.
template <class Work>
auto allocating(const char* what, const Operand& from, const Work& work) {
  try {
    return work();
  } catch (const std::runtime_error&) {
    fail_to_allocate(query(aoti_torch_get_device_type, from.tensor()), what, from.shape());
  }
}

}  // namespace

std::string to_text(int64_t number) { return std::to_string(number); }
std::string to_text(DType dtype) { return kDTypes[int(dtype)].name; }
std::string to_text(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) text += (text.empty() ? "" : ", ") + to_text(size);
  return "[" + text + "]";
}

std::string take_string(StringHandle handle) {
  const std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> owner(handle,
                                                                            torch_delete_string);
  const char* text;
  size_t length;
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &text));
  TORCH_ERROR_CODE_CHECK(torch_string_length(handle, &length));
  return {text, length};
}

Operand::Operand(const char* name, const MaybeTensor& tensor, const Operand* lead)
    : name_(name), tensor_(tensor) {
  if (!tensor) return;
  require(tensor->defined(), name, " must be a tensor, not None");
  shape_ = query(aoti_torch_get_sizes, *tensor, tensor->dim());
  strides_ = query(aoti_torch_get_strides, *tensor, shape_.size());
  dtype_ = dtype_of(name, *tensor);
  device_ = {query(aoti_torch_get_device_type, *tensor),
             query(aoti_torch_get_device_index, *tensor)};
  if (lead) require(device_ == lead->device_, name, " must be on the device of ", lead->name_);
  may_be_float64_ = dtype_ == DType::Float64 && is_stand_in() && (!lead || lead->dtype_ == dtype_);
  check_storage();
}

// Sharding and offloading free a tensor's storage and leave its shape.
void Operand::check_storage() const {
  if (is_empty()) return;
  int64_t bytes;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor_->get(), &bytes));
  require(tensor_->storage_offset() * size_of(dtype_) + span() <= bytes, name_,
          " is larger than its storage, which may have been freed");
}

int64_t Operand::span() const {
  int64_t last = 0;
  for (int64_t d = 0; d < shape_.size(); ++d) last += (shape_[d] - 1) * strides_[d];
  return (last + 1) * size_of(dtype_);
}

const Operand& Operand::is_float() const {
  require(dtype_ <= DType::Float16 || may_be_float64_, name_,
          " must be float32, bfloat16 or float16, not ", dtype_);
  return *this;
}

const Operand& Operand::has_dtype(DType dtype) const {
  require(!*this || dtype_ == dtype, name_, " must be ", dtype, ", not ", dtype_);
  return *this;
}

const Operand& Operand::has_rank(int64_t rank) const {
  require(!*this || shape_.size() == rank, name_, " must have ", rank, " dimensions, not shape ",
          shape_);
  return *this;
}

const Operand& Operand::has_shape(const Shape& shape) const {
  require(!*this || shape_ == shape, name_, " must have shape ", shape, ", not ", shape_);
  return *this;
}

const Operand& Operand::has_features() const {
  require(!shape_.empty(), name_, " must have at least one dimension");
  return *this;
}

const Operand& Operand::is_within_limits() const {
  if (shape_.empty() || is_stand_in()) return *this;
  int64_t rows = 1;
  for (int64_t d = 0; d + 1 < shape_.size(); ++d) {
    rows = least(rows * std::clamp<int64_t>(shape_[d], 1, kSizeLimit), kSizeLimit);
  }
  require(rows < kSizeLimit && size(-1) < kSizeLimit, name_, " has shape ", shape_,
          ", and the limit is ", kSizeLimit - 1, " rows of as many elements");
  return *this;
}

const Operand& Operand::is_contiguous() const {
  require(!*this || is_stand_in() || tensor_->is_contiguous(), name_, " must be contiguous");
  return *this;
}

const Operand& Operand::is_writable() const {
  if (is_stand_in()) return *this;
  bool apart = strides_[shape_.size() - 1] == 1;
  for (int64_t d = shape_.size() - 1, reach = 1; apart && d >= 0; --d) {
    apart = shape_[d] <= 1 || strides_[d] >= reach;
    if (apart) reach += most(shape_[d] - 1, 0) * strides_[d];
  }
  require(apart || tensor_->is_contiguous(), name_, " is written to, and must have dense rows");
  // A copy-on-write tensor now gets memory of its own.
  allocating("a copy of a tensor", *this, [&] { return tensor_->mutable_data_ptr(); });
  return *this;
}

const Operand& Operand::is_apart_from(const Operand& written) const {
  if (!*this || is_empty() || written.is_empty() || is_stand_in()) return *this;
  require(data() + span() <= written.data() || written.data() + written.span() <= data(), name_,
          " overlaps ", written.name_, ", which is written to");
  return *this;
}

bool Operand::is_same_as(const Operand& other) const {
  return *this && data() == other.data() && dtype_ == other.dtype_ && shape_ == other.shape_ &&
         strides_ == other.strides_;
}

bool Operand::is_slice_of(const Operand& whole) const {
  if (is_stand_in() || is_empty()) return true;
  for (int64_t d = 0; d < shape_.size(); ++d) {
    if (shape_[d] > 1 && strides_[d] != whole.strides_[d]) return false;
  }
  return data() == whole.data();
}

View Operand::view() const {
  if (!*this) return {};
  int64_t sizes[] = {1, 1, 1, 1}, strides[] = {0, 0, 0, size_of(dtype_)};
  for (int64_t from = shape_.size(), to = 4; from-- > 0 && to-- > 0;) {
    sizes[to] = shape_[from];
    strides[to] = strides_[from] * size_of(dtype_);
  }
  return {{const_cast<char*>(data()), dtype_, sizes[2], sizes[3], strides[2], strides[3]},
          sizes[0],
          sizes[1],
          strides[0],
          strides[1]};
}

View with_heads_and_rows_swapped(View view) {
  std::swap(view.heads, view.rows);
  std::swap(view.head_stride, view.row_stride);
  return view;
}

View Operand::packed_view() const { return with_heads_and_rows_swapped(view()); }

View Operand::broadcast_view(const Shape& shape) const {
  if (!*this) return {};
  View v = has_rank(shape.size()).view();
  int64_t* sizes[] = {&v.batches, &v.heads, &v.rows, &v.cols};
  int64_t* strides[] = {&v.batch_stride, &v.head_stride, &v.row_stride, &v.col_stride};
  for (int64_t d = 0, axis = 4 - shape.size(); d < shape.size(); ++d, ++axis) {
    require(shape_[d] == shape[d] || shape_[d] == 1, name_, " has shape ", shape_,
            ", which does not broadcast to ", shape);
    if (shape_[d] != shape[d]) *strides[axis] = 0;
    *sizes[axis] = shape[d];
  }
  return v;
}

View Operand::rows_view() {
  if (!*this) return {};
  int64_t rows = 1, row_stride = 0;
  for (int64_t d = shape_.size() - 2; d >= 0; --d) {
    if (rows == 1) row_stride = strides_[d];
    if (shape_[d] > 1 && strides_[d] != rows * row_stride && !is_empty()) {
      const Tensor source = *tensor_;
      const auto copy = [&] { return torch::stable::contiguous(source); };
      *this = Operand(name_, allocating("a copy of a tensor", *this, copy));
      // A tape must make the copy again, or its kernel would read the values of the first run.
      if (tape::is_recording()) {
        tape::add([source, to = *tensor_](int64_t) mutable { torch::stable::copy_(to, source); },
                  {this});
      }
      return rows_view();
    }
    rows *= shape_[d];
  }
  View v = view();
  v.batches = v.heads = 1;
  v.rows = rows;
  v.row_stride = row_stride * size_of(dtype_);
  return v;
}

Operand Operand::allocate(const Shape& shape, DType dtype, const Shape& order) const {
  Operand out;
  out.shape_ = out.strides_ = shape;
  out.dtype_ = dtype;
  out.device_ = device_;
  for (int64_t i = shape.size(), stride = 1; i-- > 0;) {
    const int64_t d = order.empty() ? i : order[i];
    out.strides_[d] = stride;
    require(!__builtin_mul_overflow(stride, most(shape[d], 1), &stride), "an output of shape ",
            shape, " is too large");
  }
  const auto [type, index] = device_;
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(shape.size(), shape.begin(), out.strides_.begin(),
                               kDTypes[int(dtype)].code(), type, index, &handle)) {
    fail_to_allocate(type, "an output", shape);
  }
  out.tensor_.emplace(handle);
  if (!out.is_empty() && out.span() >= kMappedBytes && type == aoti_torch_device_type_cpu()) {
    ask_for_huge_pages(out.data(), out.span());
  }
  return out;
}

PartialSums::PartialSums(const Operand& lead, bool needed, int64_t parts, int64_t count,
                         int64_t width)
    : parts_(parts),
      needed_(needed),
      sums_(!needed      ? lead.nothing(DType::Float32)
            : parts == 1 ? lead.allocate({count, width}, DType::Float32)
                         : lead.allocate({parts, count, width}, DType::Float32)) {}

View PartialSums::view() const {
  View view = sums_.view();
  view.heads = parts_;
  return view;
}

Tensor PartialSums::total() const {
  const int64_t first[] = {0};
  using Dims = torch::headeronly::IntHeaderOnlyArrayRef;
  const auto sum = [&] { return torch::stable::sum(sums_.tensor(), Dims(first)); };
  return needed_ && parts_ != 1 ? allocating("the sum of a tensor", sums_, sum) : sums_.tensor();
}

DType float_named(const char* argument, const std::string& name) {
  for (DType dtype : {DType::Float32, DType::BFloat16, DType::Float16}) {
    if (name == to_text(dtype)) return dtype;
  }
  throw std::invalid_argument(to_text(argument) + " must be float32, bfloat16 or float16");
}

Shape with_last(Shape shape, int64_t size) {
  shape[shape.size() - 1] = size;
  return shape;
}

DropoutRate dropout_rate(double p, const Operand& seed) {
  require(p >= 0 && p <= 1, "dropout_p must be between 0 and 1");
  require(p == 0 || seed, "seed is needed when dropout_p is not 0");
  seed.has_dtype(DType::Int64).has_shape({1});
  constexpr uint32_t kDraws = 1 << 16;
  const auto threshold = uint32_t(std::floor(p * kDraws + 0.5));
  return {threshold, threshold == kDraws ? 0 : float(double(kDraws) / (kDraws - threshold))};
}

}  // namespace tk
