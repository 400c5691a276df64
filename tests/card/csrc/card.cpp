// Registers the card with torch, and gives Python its C interface. The parts are headers, since
// each file that includes torch's takes seconds to compile.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "ops.h"

namespace card {
namespace {

using c10::DispatchKey;
using std::optional;

// These only read or change a tensor's layout, which their CPU kernels do on any device.
const std::set<std::string> kLayoutOps = {
    "aten::_reshape_alias", "aten::as_strided", "aten::is_set_to",       "aten::set_",
    "aten::unfold",         "aten::view",       "aten::view_as_complex", "aten::view_as_real"};

// The CPU's are composed of other ops, and CUDA's are one kernel or one call of a library.
const std::set<std::string> kWholeOps = {"aten::_foreach_copy_", "aten::convolution",
                                         "aten::convolution_backward", "aten::copy_"};

Tensor empty(c10::IntArrayRef sizes, optional<c10::ScalarType> dtype, optional<c10::Layout>,
             optional<Device> device, optional<bool>, optional<c10::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &allocator, c10::DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                     optional<c10::ScalarType> dtype, optional<c10::Layout>,
                     optional<Device> device, optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &allocator,
                                           c10::DispatchKeySet(DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

// One fused kernel, in vendor.py, stands for cuDNN's, flash and the memory-efficient attention.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor&,
                         const optional<Tensor>& mask, double, bool, optional<double>, bool) {
  bool is_fused = at::globalContext().userEnabledMemEfficientSDP() && query.dim() == 4 &&
                  query.scalar_type() != c10::kDouble && query.numel() && key.numel() &&
                  query.size(0) == key.size(0);
  if (is_fused && query.size(1) != key.size(1)) is_fused = !mask && query.element_size() == 2;
  return int64_t(is_fused ? at::SDPBackend::efficient_attention : at::SDPBackend::math);
}

// Libraries are never freed, since Python's kernels would be gone by the time that they were.
torch::Library& library(const std::string& space, DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

torch::CppFunction host_kernel() {
  return torch::CppFunction::makeFromBoxedFunction<&run_on_host>();
}

// No exception may cross into ctypes, so an entry that can fail returns its error's text.
template <class Work>
const char* error_of(const Work& work) {
  static thread_local std::string text;
  try {
    work();
    return nullptr;
  } catch (const c10::Error& error) {
    text = error.what_without_backtrace();
  } catch (const std::exception& error) {
    text = error.what();
  }
  return text.c_str();
}

std::map<int64_t, std::weak_ptr<Pool>> pools;

}  // namespace

extern "C" {

void register_device() {
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  c10::SetAllocator(c10::kCUDA, &allocator);
}

void register_aten() {
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&choose_attention);
  // Python reaches `run_on_host` for any op by this key, which nothing else uses.
  library("_", DispatchKey::PrivateUse2).fallback(host_kernel());
  torch::Library& aten = library("aten", DispatchKey::CUDA);
  aten.impl("empty.memory_format", &empty);
  aten.impl("empty_strided", &empty_strided);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!name.name.starts_with("aten::") || !op) continue;
    if (op->hasKernelForDispatchKey(DispatchKey::CUDA)) continue;
    const bool is_whole = kWholeOps.contains(name.name) && name.overload_name.empty();
    if (!is_whole && !op->hasKernelForDispatchKey(DispatchKey::CPU)) continue;
    aten.impl(c10::toString(name).c_str(),
              kLayoutOps.contains(name.name)
                  ? torch::CppFunction::makeFromBoxedFunction<&run_cpu_kernel>()
                  : host_kernel());
  }
}

void register_op(const char* space, const char* name) {
  library(space, DispatchKey::CUDA).impl(name, host_kernel());
}

int get_device() { return current_device; }
void set_device(int device) { current_device = device < 0 ? current_device : device; }
int exchange_device(int device) { return device < 0 ? -1 : std::exchange(current_device, device); }
int count_devices() { return kDevices; }
int make_stream() { return new_stream(); }
int get_stream(int device) { return current_streams[device]; }
void set_stream(int device, int stream) { current_streams[device] = stream; }

void forbid_waits(int on) { waits_are_errors = on; }

const char* synchronize(int device, const char* why) {
  return error_of([&] { wait_for(device, why); });
}

int64_t allocated_bytes(int device) { return usage[device].allocated; }
int64_t reserved_bytes(int device) { return usage[device].allocated + usage[device].pooled; }
int64_t peak_bytes(int device) { return usage[device].peak; }
void reset_peak(int device) { usage[device].peak = usage[device].allocated; }
void set_poison(int on) { poisons = on; }

int64_t busy_time() { return busy_nanoseconds; }

void open_journal() {
  journal.text.clear();
  journal.is_open = true;
}

const char* close_journal() {
  journal.is_open = false;
  return journal.text.c_str();
}

void note_launch(const char* kernel, int64_t programs) {
  if (!journal.is_open) return;
  journal.add("triton", kernel, current_device, programs, captures.on(current_device));
}

bool is_capturing() { return captures.on(current_device) != nullptr; }

Graph* begin_capture(int pool_id) {
  std::shared_ptr<Pool> pool = pools[pool_id].lock();
  if (!pool) pools[pool_id] = pool = std::shared_ptr<Pool>(new Pool{current_device});
  Graph* graph = new Graph(current_device, pool);
  captures.set(current_streams[current_device], graph);
  return graph;
}

const char* end_capture(Graph* graph) {
  captures.set(current_streams[current_device], nullptr);
  return error_of([&] { graph->finish(); });
}

const char* replay(Graph* graph) {
  return error_of([&] { graph->replay(); });
}

void free_graph(Graph* graph) { delete graph; }

}  // extern "C"
}  // namespace card
